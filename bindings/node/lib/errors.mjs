// The error classes, and the conversion of the addon's failures to them.

import native from "./native.mjs";

/** @import { Result } from "./result.mjs" */
/** @import { Denial, ErrorCode, FileErrorKind } from "./types.mjs" */

/** The base of every error of Ravelin's. Branch on `code`, because messages can change. */
export class RavelinError extends Error {
  /** @param {{ code: ErrorCode, message: string }} fields */
  constructor({ code, message }) {
    super(message);
    this.name = new.target.name;
    this.code = code;
  }
}

/** The request was rejected, and nothing ran. */
export class RefusedError extends RavelinError {}

/** The sandbox or the helper terminated. The command may have run, and has been killed. */
export class LostError extends RavelinError {}

/** A file operation failed inside the sandbox. */
export class FileError extends RavelinError {
  /** @param {{ message: string, kind: FileErrorKind, path: string, denials: Denial[] }} fields */
  constructor({ message, kind, path, denials }) {
    super({ code: "file", message });
    this.kind = kind;
    this.path = path;
    this.denials = denials;
  }
}

/** The host changed `paths` meanwhile, so the overlay changed nothing. */
export class ConflictError extends RavelinError {
  /** @param {{ message: string, paths: string[] }} fields */
  constructor({ message, paths }) {
    super({ code: "conflict", message });
    this.paths = paths;
  }
}

/** A command that was run with `check` did not exit with 0. */
export class CommandError extends RavelinError {
  /** @param {Result} result */
  constructor(result) {
    super({ code: "command-failed", message: result.report.reason ?? `the command exited with ${result.exitCode}` });
    this.result = result;
  }
}

/** Every other code is a `RefusedError`. */
const ERROR_CLASSES = { file: FileError, conflict: ConflictError, lost: LostError, io: RavelinError };

/**
 * Returns the value of a call to the addon, or throws its error.
 * @template T
 * @param {T | native.Failure} value
 * @returns {T}
 */
export function unwrapValue(value) {
  if (!(value instanceof native.Failure)) return value;
  const fields = JSON.parse(value.fields);
  throw new (ERROR_CLASSES[/** @type {keyof typeof ERROR_CLASSES} */ (fields.code)] ?? RefusedError)(fields);
}
