// Compares `--config` with the real sandbox-runtime: its schema, and what it blocks.

import assert from "node:assert/strict";
import fs from "node:fs";
import { test } from "node:test";
import { SECRET, TEST_ROOT, Workspace } from "./workspace.mjs";

const PACKAGE_DIRECTORY = `${TEST_ROOT}/agents/lib/node_modules/@anthropic-ai/sandbox-runtime`;
const { SandboxRuntimeConfigSchema: schema } = await import(`${PACKAGE_DIRECTORY}/dist/sandbox/sandbox-config.js`);
const RAVELIN_RUN = ["ravelin", "run", "--via", "userns", "--config", "../settings.json", "--"];

/** Returns minimal settings, with each object of `overrides` merged into its section. */
function buildSettings(overrides = {}) {
  /** @type {Record<string, unknown>} */
  const settings = {
    network: { allowedDomains: [], deniedDomains: [] },
    filesystem: { denyRead: [], allowWrite: ["."], denyWrite: [] },
  };
  for (const [key, value] of Object.entries(overrides)) {
    settings[key] = key in settings ? Object.assign(Object(settings[key]), value) : value;
  }
  return settings;
}

/**
 * @param {Workspace} workspace
 * @param {object} settings
 */
function runWithSettings(workspace, settings) {
  workspace.writeFile("../settings.json", JSON.stringify(settings));
  return workspace.runProgram([...RAVELIN_RUN, "true"]);
}

test("every key of the schema is known", async () => {
  const workspace = new Workspace("userns");
  const { shape } = schema.innerType();
  const sections = { network: shape.network, filesystem: shape.filesystem, credentials: shape.credentials.unwrap() };
  const overrides = Object.keys(shape).flatMap((key) => (key in sections ? [] : [{ [key]: {} }]));
  for (const [name, section] of Object.entries(sections)) {
    overrides.push(...Object.keys(section.shape).map((key) => ({ [name]: { [key]: {} } })));
  }
  assert.ok(overrides.length > 50);
  for (const override of overrides) {
    assert.doesNotMatch((await runWithSettings(workspace, buildSettings(override))).stderr, /no such key/);
  }
  assert.match((await runWithSettings(workspace, buildSettings({ unknown: {} }))).stderr, /no such key/);
});

test("hosts, paths and required keys are validated as in the schema", async () => {
  const workspace = new Workspace("userns");
  const hosts = ["a.test", "*.a.test:443", "localhost", "127.0.0.1:80", "[::1]:80", "any", "host", "*", "*.test"];
  hosts.push("https://a.test", "a.test/path", "10.0.0.0/8", "a*.test", "a.test:0", "");
  const paths = ["a", "", 1, null, { path: "a" }, { path: "a", literal: true }, { path: "a", literal: true, b: 1 }];
  for (const settings of [
    {},
    { network: buildSettings().network },
    ...hosts.map((host) => buildSettings({ network: { allowedDomains: [host] } })),
    ...["*", "*:22", "*x", "*.a.test"].map((host) => buildSettings({ network: { deniedDomains: [host] } })),
    ...paths.map((path) => buildSettings({ filesystem: { denyRead: [path] } })),
    ...[undefined, "a"].map((denyWrite) => buildSettings({ filesystem: { denyWrite } })),
    ...[0, 10, 11].map((depth) => buildSettings({ mandatoryDenySearchDepth: depth })),
  ]) {
    const { isSuccess, stderr } = await runWithSettings(workspace, settings);
    assert.equal(isSuccess, schema.safeParse(settings).success, `${JSON.stringify(settings)}: ${stderr}`);
  }
});

test("whatever sandbox-runtime blocks, Ravelin blocks", async () => {
  const paths = [".env", ".env.example", ".bashrc", ".vscode/a", "a/b/.zshrc", "a/.claude/commands/a", "a/file"];
  paths.push("a/b/c.pem", "keys/private", "keys/public/a", "../outside/docs/a", "../outside/docs/key");
  paths.push("../outside/target", "../home/.ssh/key");
  const missingPaths = [".gitmodules", ".mcp.json", ".git/hooks/pre-commit", "missing", "new", "../outside/new"];
  const probes = [...paths, "link.pem", ".git/config", ...missingPaths];
  const script = `for path; do grep -q . "$path" && echo "read $path"; done
    for path; do echo "#marker" >>"$path"; done; true`;
  for (const filesystem of [
    {},
    { denyRead: ["~/.ssh", ".env*", "**/*.pem", "keys/**"], allowRead: [".env.example"], denyWrite: ["a", "missing"] },
    { denyRead: ["..", "../outside/docs/key", ".env", "keys"], allowRead: ["../outside/docs", "keys/public"] },
    { allowWrite: [".", "../outside", ".vscode", "a/b"], denyWrite: ["../outside/docs", "a"] },
  ]) {
    const accessLists = [];
    for (const launcher of [["srt", "--settings", "../settings.json", "--"], RAVELIN_RUN]) {
      const workspace = new Workspace("userns");
      for (const path of paths) workspace.writeFile(path, SECRET);
      workspace.writeFile("../settings.json", JSON.stringify(buildSettings({ filesystem })));
      await workspace.runChecked(["sh", "-ec", "git init -q; ln -s ../outside/target link.pem"]);
      const stdout = await workspace.runChecked([...launcher, "sh", "-c", script, "sh", ...probes]);
      const writtenPaths = probes.filter((path) => {
        const hostPath = `${workspace.directory}/${path}`;
        return fs.existsSync(hostPath) && fs.readFileSync(hostPath, "utf8").includes("#marker");
      });
      accessLists.push([...stdout.trim().split("\n"), ...writtenPaths.map((path) => `write ${path}`)]);
    }
    const [expectedAccesses, accesses] = accessLists;
    assert.ok(accesses.includes("write new") && accesses.includes("read a/file"));
    assert.deepEqual(accesses, expectedAccesses, JSON.stringify(filesystem));
  }
});
