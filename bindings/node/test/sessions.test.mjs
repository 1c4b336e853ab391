import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { once } from "node:events";
import { test } from "node:test";
import { setTimeout } from "node:timers/promises";
import { promisify } from "node:util";
import { Worker } from "node:worker_threads";
import { Sandbox, Session } from "ravelin";
import { BACKENDS, countDescriptors, createSandbox, startSession } from "./fixture.mjs";

for (const via of BACKENDS) {
  test(`a session keeps state and is found by name on ${via}`, async (context) => {
    const { session } = await startSession(context, via);
    await session.run("echo kept >/tmp/file");
    assert.equal((await Session.connect(session.name).run(["cat", "/tmp/file"])).stdout, "kept\n");
    assert.equal((await Session.list()).find(({ name }) => name === session.name).via, via);
    await assert.rejects(createSandbox(via).sandbox.start({ name: session.name }), { code: "session-exists" });
    await session[Symbol.asyncDispose]();
    assert.equal(await session.isRunning(), false);
    await assert.rejects(session.run("true"), { name: "RefusedError", code: "session-gone" });
  });

  test(`only a detached session outlives its process on ${via}`, { timeout: 120_000 }, async () => {
    const script = `import { Sandbox } from "ravelin";
      await new Sandbox({ via: "${via}" }).start({ name: "tied-${via}" });
      await new Sandbox({ via: "${via}" }).start({ name: "detached-${via}", detached: true });
      globalThis.gc();
      await new Promise(setImmediate);
      const { Session } = await import("ravelin");
      await Session.connect("tied-${via}").run("true", { check: true });`;
    await promisify(execFile)(process.execPath, ["--expose-gc", "--input-type=module", "--eval", script]);
    while (await Session.connect(`tied-${via}`).isRunning()) await setTimeout(20);
    const detached = Session.connect(`detached-${via}`);
    assert.equal(await detached.isRunning(), true);
    await detached.stop();
  });
}

test("one event loop serves concurrent sessions, and stop releases their descriptors", async () => {
  const sandbox = new Sandbox({ via: "userns" });
  const sessions = await Promise.all(Array.from({ length: 30 }, () => sandbox.start()));
  await Promise.all(sessions.map((session) => session.run(`echo ${session.name} >/tmp/name`)));
  for (const session of sessions) assert.equal((await session.run("cat /tmp/name")).stdout, `${session.name}\n`);
  const countBeforeStop = countDescriptors();
  await Promise.all(sessions.map((session) => session.stop()));
  assert.ok(countDescriptors() <= countBeforeStop - sessions.length);
});

test("a worker thread can use the package, and be terminated during a command", async () => {
  const script = `import("ravelin").then(({ Sandbox }) => new Sandbox({ via: "userns" }).run("echo a; sleep 300", {
    onStdout: (text) => require("node:worker_threads").parentPort.postMessage(text),
  }))`;
  const worker = new Worker(script, { eval: true });
  assert.deepEqual(await once(worker, "message"), ["a\n"]);
  await worker.terminate();
  assert.equal((await new Sandbox({ via: "userns" }).run(["true"])).exitCode, 0);
});
