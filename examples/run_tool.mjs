#!/usr/bin/env node
// An agent's shell tool: runs a script in a workspace, and prints the result for the model.
//
// usage: run_tool.mjs WORKSPACE SCRIPT

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, readFile, rm } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { text } from "node:stream/consumers";

/**
 * @typedef {object} Report
 * @property {string} outcome
 * @property {number} code
 * @property {string | null} reason
 * @property {{ operation: string, path: string }[] | null} denials
 */

/**
 * @param {string} workspace
 * @param {string} script
 * @returns {Promise<string>}
 */
async function run(workspace, script) {
  // Outside the workspace, so that the command cannot touch the report.
  const directory = await mkdtemp(join(tmpdir(), "ravelin-"));
  try {
    const reportFile = join(directory, "report.json");
    const rules = ["--write", workspace, "--cwd", workspace, "--deny", ".env"];
    const options = ["--timeout", "30s", "--report", reportFile];
    const child = spawn("ravelin", ["run", ...rules, ...options, "--", "sh", "-c", script], {
      stdio: ["ignore", "pipe", "pipe"],
    });
    const [out, errors] = await Promise.all([text(child.stdout), text(child.stderr), once(child, "close")]);

    /** @type {Report} */
    const report = JSON.parse(await readFile(reportFile, "utf8"));
    // The status alone cannot distinguish a rejection from a command that exits 125.
    if (report.outcome === "refused") {
      throw new Error(report.reason ?? "refused");
    }
    const denials = (report.denials ?? []).map((denial) => `[denied: ${denial.operation} ${denial.path}]`);
    return out + errors + [`[${report.outcome}, status ${report.code}]`, ...denials].join("\n");
  } finally {
    await rm(directory, { recursive: true });
  }
}

console.log(await run(process.argv[2], process.argv[3]));
