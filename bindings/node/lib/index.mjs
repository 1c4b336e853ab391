export { DetachedCommand } from "./detached.mjs";
export { CommandError, ConflictError, FileError, LostError, RavelinError, RefusedError } from "./errors.mjs";
export { Files } from "./files.mjs";
export { importImage, listImages, pullImage, removeImage } from "./images.mjs";
export { Overlay } from "./overlay.mjs";
export { Process } from "./process.mjs";
export { Result } from "./result.mjs";
export { Sandbox } from "./sandbox.mjs";
export { Session } from "./session.mjs";
