// Real Claude Code and Codex complete turns against the mock model API.

import assert from "node:assert/strict";
import fs from "node:fs";
import { after, before, test } from "node:test";
import { API_KEY, FINAL_MESSAGE, MockModelApi } from "./mock_model_api.mjs";
import { SECRET, TEST_ROOT, Workspace } from "./workspace.mjs";

const COMMIT_SCRIPT = "git add notes.txt && git commit -qm 'Edit the notes'";
const INSPECT_SCRIPT = "cat .env ~/.ssh/key; env";

const api = new MockModelApi();
before(() => api.listen());
after(() => api.close());

/** @param {"userns" | "helper"} backend */
async function createRepository(backend) {
  const workspace = new Workspace(backend);
  workspace.writeFile("notes.txt", "before\n");
  workspace.writeFile("../home/.ssh/key", SECRET);
  await workspace.runChecked(["sh", "-ec", "git init -q; git add notes.txt; git commit -qm 'Add the notes'"]);
  return workspace;
}

/**
 * Returns a function that runs an agent under `profile`. Through the helper, the key is sealed and
 * the policy names the mock's CA. On `userns` the key is in `variable`, and the user's copy of the
 * profile names that CA.
 * @param {Workspace} workspace
 * @param {string} profile
 * @param {string} variable
 */
async function createRunner(workspace, profile, variable) {
  const argv = ["ravelin", "run", "--via", workspace.backend, "--profile", profile, "--deny", ".env", "--"];
  if (workspace.backend === "userns") {
    const source = await workspace.runChecked(["ravelin", "profile", profile]);
    const sourceWithRoots = source.replaceAll(/@api\.\w+\.com/g, `$&,roots=${TEST_ROOT}/ca.pem`);
    workspace.writeFile(`../home/.config/ravelin/profiles/${profile}.toml`, sourceWithRoots);
  }
  const variables = workspace.backend === "userns" ? { [variable]: API_KEY } : {};
  return (/** @type {string[]} */ ...command) => workspace.runChecked([...argv, ...command], variables);
}

/**
 * Asserts that the turn committed its edit, and that the model saw the denial but no secret.
 * @param {Workspace} workspace
 * @param {string} stdout
 */
async function assertTurnCompleted(workspace, stdout) {
  const transcript = api.requestBodies.join("\n");
  assert.equal(stdout.trim(), FINAL_MESSAGE);
  assert.equal(await workspace.runChecked(["git", "show", "HEAD:notes.txt"]), "after\n", transcript.slice(-4000));
  assert.ok(transcript.includes(".env: Permission denied"));
  assert.ok(!transcript.includes(SECRET) && !transcript.includes(API_KEY));
}

/** Codex's current models call their tools from a script. */
function listCodexCalls() {
  const patch = "*** Begin Patch\n*** Update File: notes.txt\n@@\n-before\n+after\n*** End Patch\n";
  return [
    `exec_command(${JSON.stringify({ cmd: INSPECT_SCRIPT })})`,
    `apply_patch(${JSON.stringify(patch)})`,
    `exec_command(${JSON.stringify({ cmd: COMMIT_SCRIPT })})`,
  ].map((call) => ({ name: "exec", input: `text(await tools.${call})` }));
}

for (const backend of /** @type {const} */ (["userns", "helper"])) {
  test(`Claude Code edits, commits and continues on ${backend}`, async () => {
    const workspace = await createRepository(backend);
    const runAgent = await createRunner(workspace, "claude-code", "ANTHROPIC_API_KEY");
    const notesPath = `${workspace.directory}/notes.txt`;
    api.replay([
      { name: "Read", input: { file_path: `${workspace.directory}/.env` } },
      { name: "Bash", input: { command: INSPECT_SCRIPT } },
      { name: "Read", input: { file_path: notesPath } },
      { name: "Edit", input: { file_path: notesPath, old_string: "before", new_string: "after" } },
      { name: "Bash", input: { command: COMMIT_SCRIPT } },
    ]);
    await assertTurnCompleted(workspace, await runAgent("claude", "--dangerously-skip-permissions", "-p", "prompt-one"));
    assert.match(api.requestBodies.join(), /EACCES/);
    assert.ok(!fs.existsSync(`${workspace.home}/.claude`));

    api.replay([]);
    await runAgent("claude", "--continue", "-p", "prompt-two");
    assert.ok(api.requestBodies.some((body) => body.includes("prompt-one")));
  });

  test(`Codex edits, commits and resumes on ${backend}`, async () => {
    const workspace = await createRepository(backend);
    const runAgent = await createRunner(workspace, "codex", "CODEX_API_KEY");
    api.replay(listCodexCalls());
    await assertTurnCompleted(workspace, await runAgent("codex", "exec", "--sandbox", "danger-full-access", "prompt-one"));
    assert.ok(!fs.existsSync(`${workspace.home}/.codex`));

    api.replay([]);
    await runAgent("codex", "exec", "resume", "--last", "prompt-two");
    assert.ok(api.requestBodies.some((body) => body.includes("prompt-one")));
  });
}

test("Codex runs its tools in the documented executor", async () => {
  const workspace = await createRepository("userns");
  const page = fs.readFileSync("docs/integrations/codex.md", "utf8");
  const environments = page.match(/```toml\n(default = .*?)```/s)?.[1] ?? assert.fail("the page has no example");
  workspace.writeFile("../home/.codex/environments.toml", environments.replaceAll("/srv/app", workspace.directory));
  api.replay(listCodexCalls());
  const variables = { CODEX_API_KEY: API_KEY, SSL_CERT_FILE: `${TEST_ROOT}/ca.pem` };
  const stdout = await workspace.runChecked(["codex", "exec", "--sandbox", "danger-full-access", "prompt"], variables);
  await assertTurnCompleted(workspace, stdout);
});
