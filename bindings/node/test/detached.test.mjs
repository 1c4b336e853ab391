import assert from "node:assert/strict";
import { once } from "node:events";
import http from "node:http";
import { test } from "node:test";
import { BACKENDS, startSession } from "./fixture.mjs";

for (const via of BACKENDS) {
  test(`a detached command has a log, and survives an aborted wait on ${via}`, async (context) => {
    const { session } = await startSession(context, via);
    await session.run(["mkfifo", "gate"]);
    const command = await session.runDetached("echo first; cat gate >&2; exit 3");
    await assert.rejects(command.wait({ signal: AbortSignal.timeout(20) }), { name: "TimeoutError" });
    assert.deepEqual((await session.listDetached()).map(({ id, isRunning }) => [id, isRunning]), [[command.id, true]]);
    let log = "";
    for await (const chunk of session.getDetached(command.id).followLogs()) {
      if (log === "") await session.run("echo second >gate");
      log += chunk.data;
    }
    assert.equal(log, "first\nsecond\n");
    assert.equal((await command.wait()).code, 3);
    assert.equal((await command.readLogs(6)).data.toString(), "second\n");
    const sleeper = await session.runDetached(["sleep", "300"]);
    await sleeper.kill();
    assert.equal((await sleeper.wait()).signal, 9);
  });

  test(`hosts and ports are added to a running session on ${via}`, async (context) => {
    const { session } = await startSession(context, via, { allowAdditions: true });
    const server = http.createServer((_, response) => response.end("from the host"));
    await once(server.listen(0, "11.0.0.1"), "listening");
    context.after(() => server.close());
    const download = ["curl", "--silent", `http://files.test:${server.address().port}`];
    assert.notEqual((await session.run(download)).exitCode, 0);
    await session.allowHosts("files.test");
    assert.equal((await session.run(download)).stdout, "from the host");

    const program = 'http.createServer((_, response) => response.end("inside")).listen(8000, () => console.log())';
    await (await session.runDetached(["node", "--eval", program])).followLogs().next();
    const hostPort = await session.publishPort(8000);
    assert.deepEqual(await session.listPorts(), [{ port: 8000, hostPort, allowsAllUsers: false }]);
    assert.equal(await (await fetch(`http://127.0.0.1:${hostPort}`)).text(), "inside");
  });
}
