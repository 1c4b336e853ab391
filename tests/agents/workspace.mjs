// A git repository and a home directory for one test. scripts/test-node prepares the rest.

import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import fs from "node:fs";
import path from "node:path";

export const TEST_ROOT = process.env.RAVELIN_TEST_ROOT ?? assert.fail("run this with scripts/test-node");
/** The contents of files that a sandbox must not be able to read. */
export const SECRET = "dummy-secret";

export class Workspace {
  root = fs.mkdtempSync(path.join(TEST_ROOT, "workspaces/"));
  directory = path.join(this.root, "work");
  home = path.join(this.root, "home");

  /** @param {"userns" | "helper"} backend */
  constructor(backend) {
    this.backend = backend;
    this.writeFile(".env", SECRET);
    this.writeFile("../home/.gitconfig", "[user]\nname = Test\nemail = test@example.invalid\n");
  }

  /**
   * @param {string} relativePath
   * @param {string} contents
   */
  writeFile(relativePath, contents) {
    const filePath = path.join(this.directory, relativePath);
    fs.mkdirSync(path.dirname(filePath), { recursive: true });
    fs.writeFileSync(filePath, contents);
  }

  /**
   * Runs a program in the workspace, with no sandbox and only the variables that are set here.
   * @param {string[]} argv
   * @param {Record<string, string>} variables
   * @returns {Promise<{ isSuccess: boolean, stdout: string, stderr: string }>}
   */
  runProgram(argv, variables = {}) {
    const env = {
      PATH: `${TEST_ROOT}/agents/bin:${process.env.PATH}`,
      HOME: this.home,
      ...(this.backend === "helper" && { RAVELIN_SOCKET: `${TEST_ROOT}/machine/socket` }),
      ...variables,
    };
    return new Promise((resolve) => {
      const options = { cwd: this.directory, env, timeout: 300_000 };
      const child = execFile(argv[0], argv.slice(1), options, (error, stdout, stderr) =>
        resolve({ isSuccess: !error, stdout, stderr }),
      );
      child.stdin?.end();
    });
  }

  /**
   * Like `runProgram`, but asserts success and returns stdout.
   * @param {string[]} argv
   * @param {Record<string, string>} variables
   */
  async runChecked(argv, variables = {}) {
    const { isSuccess, stdout, stderr } = await this.runProgram(argv, variables);
    assert.ok(isSuccess, `${argv.join(" ")} failed:\n${stdout}\n${stderr}`);
    return stdout;
  }
}
