import assert from "node:assert/strict";
import { once } from "node:events";
import fs from "node:fs";
import { Readable } from "node:stream";
import { buffer, text } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";
import { test } from "node:test";
import { CommandError, LostError, RefusedError, Sandbox } from "ravelin";
import { BACKENDS, countDescriptors, createSandbox, startSession } from "./fixture.mjs";

for (const via of [...BACKENDS, "landlock"]) {
  test(`run returns output, denials and the report on ${via}`, async () => {
    const { sandbox, directory } = createSandbox(via, { env: { FIRST: "a" } });
    const result = await sandbox.run('echo "$FIRST$SECOND $PWD"; cat - .env', { env: { SECOND: "b" }, stdin: "é" });
    assert.equal(result.stdout, `ab ${directory}\né`);
    assert.match(result.stderr, /Permission denied/);
    assert.deepEqual([result.exitCode, result.outcome, result.report.via], [1, "exited", via]);
    assert.ok(result.denials.some(({ path, rule }) => path === `${directory}/.env` && rule === "--deny .env"));
    assert.ok(result.report.layers.noNewPrivs && result.report.usage.wallSeconds > 0);
    assert.match((await result.explain()).join(), /--deny \.env/);
  });
}

for (const via of BACKENDS) {
  test(`outcomes are distinguished from exit codes on ${via}`, async (context) => {
    const { session } = await startSession(context, via);
    const getOutcome = ({ outcome, exitCode }) => `${outcome} ${exitCode}`;
    assert.equal(getOutcome(await session.run("exit 124")), "exited 124");
    assert.equal(getOutcome(await session.run("sleep 300", { timeoutMs: 50 })), "timeout 124");
    assert.equal(getOutcome(await session.run(["no-such-program"])), "exec-failed 127");
    const isExpected = (error) => error instanceof CommandError && error.result.stdout === "a\n";
    await assert.rejects(session.run("echo a; exit 3", { check: true }), isExpected);
    const { sandbox } = createSandbox(via, { timeoutMs: 500 });
    assert.equal((await sandbox.run(["sleep", "300"])).outcome, "timeout");
  });

  test(`abort and a throwing callback kill the process tree on ${via}`, async (context) => {
    const { session } = await startSession(context, via);
    const script = "setsid sleep 300 & echo started; wait";
    const reason = new Error("reason");
    const controller = new AbortController();
    const abortAndHang = () => new Promise(() => controller.abort(reason));
    await assert.rejects(session.run(script, { signal: controller.signal, onStdout: abortAndHang }), reason);
    await assert.rejects(session.run(script, { onStdout: () => Promise.reject(reason) }), reason);
    await assert.rejects(session.run("touch started", { signal: controller.signal }), reason);
    assert.equal((await session.run("grep -lx sleep /proc/*/comm; ls")).stdout, "");
  });

  test(`a terminal takes input and resizes on ${via}`, async (context) => {
    const { session } = await startSession(context, via);
    const child = await session.spawn("stty size; read line; stty size", { pty: { rows: 24, columns: 80 } });
    await once(child.stdout, "data");
    child.resize({ rows: 30, columns: 100 });
    child.stdin.write("typed\n");
    assert.equal((await child.wait()).stdout, "24 80\r\ntyped\r\n30 100\r\n");
  });

  test(`a stopped session loses its running command on ${via}`, async (context) => {
    const { session } = await startSession(context, via);
    const child = await session.spawn(["sleep", "300"]);
    await session.stop();
    await assert.rejects(text(child.stdout), LostError);
    await assert.rejects(child.wait(), { name: "LostError", code: "lost" });
  });
}

test("streams carry more than their buffers, and the result is truncated", async () => {
  const child = await createSandbox("userns").sandbox.spawn(["cat"], { stdin: true, maxOutput: 3 });
  const chunks = Array.from({ length: 64 }, (_, index) => Buffer.alloc(1 << 18, index));
  const [output] = await Promise.all([buffer(child.stdout), pipeline(Readable.from(chunks), child.stdin)]);
  assert.ok(output.equals(Buffer.concat(chunks)));
  const result = await child.wait();
  assert.deepEqual([result.stdoutBytes, result.stdoutTruncated], [Buffer.alloc(3), true]);
});

test("unread output makes the command wait, until wait drains it", async () => {
  const { sandbox, directory } = createSandbox("userns");
  const child = await sandbox.spawn("head -c 20000000 /dev/zero; touch finished");
  while (child.stdout.readableLength < child.stdout.readableHighWaterMark) await sandbox.run(["true"]);
  assert.ok(!fs.existsSync(`${directory}/finished`));
  assert.equal((await child.wait()).stdoutBytes.length, 20_000_000);
});

test("a destroyed stream and a signal end a command that never stops writing", async () => {
  const child = await createSandbox("userns").sandbox.spawn(["yes"], { maxOutput: 0 });
  for await (const _ of child.stdout) break;
  child.kill("SIGTERM");
  assert.equal((await child.wait()).report.signal, 15);
});

test("callbacks get whole characters, and mergeStderr keeps the order", async () => {
  const { sandbox } = createSandbox("userns");
  const texts = [];
  const script = "printf 'a\\303'; sleep 0.1; printf '\\251'; printf b >&2; printf c";
  await sandbox.run(script, { mergeStderr: true, onStdout: (chunk) => texts.push(chunk) });
  assert.equal(texts.join(""), "aébc");
});

test("finished commands keep no descriptors", async (context) => {
  const { session } = await startSession(context, "userns");
  await session.run(["true"]);
  const initialCount = countDescriptors();
  const results = [];
  while (results.length < 50) results.push(await session.run(["true"]));
  assert.ok(countDescriptors() < initialCount + 10);
  assert.deepEqual(await results[0].explain(), []);
});

test("invalid rules and options are rejected by name", async () => {
  const isRefusal = (code, pattern) => (error) =>
    error instanceof RefusedError && error.code === code && pattern.test(error.message);
  assert.throws(() => new Sandbox({ denny: ".env" }), isRefusal("invalid-request", /"denny"/));
  assert.throws(() => new Sandbox({ timeout: 5000 }), /timeoutMs/);
  assert.throws(() => new Sandbox({ memory: Number.NaN }), /memory/);
  await assert.rejects(new Sandbox({ net: "other.test" }).run("true"), isRefusal("exceeds-policy", /other\.test/));
  await assert.rejects(new Sandbox().run("true", { timeout: 1 }), /no option "timeout"/);
  await assert.rejects(new Sandbox().run("true", { timeoutMs: -1 }), RangeError);
  await assert.rejects(new Sandbox().run("true", { pty: { rows: 24, cols: 80 } }), /columns/);
  await assert.rejects(new Sandbox().run([]), TypeError);
});

test("fromConfigFile reads a file's rules", async () => {
  const { directory } = createSandbox("helper");
  fs.writeFileSync(`${directory}/rules.toml`, `read = ["${directory}"]\nmask = [".env"]`);
  const result = await Sandbox.fromConfigFile(`${directory}/rules.toml`).run(["cat", `${directory}/.env`]);
  assert.deepEqual([result.exitCode, result.stdout], [0, ""]);
});

test("a rule that JSON cannot represent is rejected", () => {
  for (const rules of [{ deny: () => [".env"] }, { deny: new Set([".env"]) }, { env: new Map([["A", "b"]]) }]) {
    assert.throws(() => new Sandbox(rules), /the rule "(deny|env)" cannot have a value of type/);
  }
});
