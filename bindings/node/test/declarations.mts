// Compiled against the installed package, and never run.

import { FileError, type Report, type Rules, Sandbox } from "ravelin";

const rules: Rules = { write: ".", denyExcept: [".venv"], timeoutMs: 1000 };
await using session = await new Sandbox(rules).start();
const result = await session.run(["true"], { onStdout: (text) => text.trim() });
export const report: Report = result.report;
export const notes: string[] = await result.explain();
export const isDenied = (error: unknown) => error instanceof FileError && error.kind === "denied";

// @ts-expect-error: the option is timeoutMs
await session.run("true", { timeout: 1 });
// @ts-expect-error: read returns text
export const bytes: Buffer = await session.files.read("file");
// @ts-expect-error: stdin may be null
(await session.spawn("cat")).stdin.end();
