// Shared by the tests, which scripts/test-node runs against the installed package.

import fs from "node:fs";
import { Sandbox } from "ravelin";
import { TEST_ROOT, Workspace } from "../../../tests/agents/workspace.mjs";

export { SECRET, TEST_ROOT } from "../../../tests/agents/workspace.mjs";
export const BACKENDS = ["userns", "helper"];

process.env.RAVELIN_SOCKET = `${TEST_ROOT}/machine/socket`;

/** Returns a sandbox that can write a new `directory` and starts there, with its `.env` denied. */
export function createSandbox(via, rules = {}) {
  const { directory } = new Workspace(via);
  return { directory, sandbox: new Sandbox({ via, write: directory, cwd: directory, deny: ".env", ...rules }) };
}

/** Starts a session that stops when the test `context` ends. */
export async function startSession(context, via, rules = {}) {
  const { directory, sandbox } = createSandbox(via, rules);
  const session = await sandbox.start();
  context.after(() => session.stop());
  return { directory, session };
}

export function countDescriptors() {
  return fs.readdirSync("/proc/self/fd").length;
}
