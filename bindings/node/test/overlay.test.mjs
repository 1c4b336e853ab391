import assert from "node:assert/strict";
import fs from "node:fs";
import { test } from "node:test";
import { Overlay } from "ravelin";
import { BACKENDS, createSandbox, startSession } from "./fixture.mjs";

for (const via of BACKENDS) {
  test(`an overlay is reviewed, applied and undone on ${via}`, async () => {
    const overlay = new Overlay(`review-${via}`);
    const { sandbox, directory } = createSandbox(via, { overlay: overlay.name });
    const path = `${directory}/file`;
    await sandbox.run("echo new >file", { check: true });
    const changes = (await overlay.diff()).map((change) => [change.path, change.status, change.hasConflict]);
    assert.deepEqual(changes, [[path, "added", false]]);
    assert.match((await overlay.createPatch()).toString(), /^\+new$/m);
    assert.deepEqual(await overlay.apply({ paths: [] }), []);
    assert.ok(!fs.existsSync(path));
    assert.equal((await overlay.apply()).length, 1);
    assert.equal(fs.readFileSync(path, "utf8"), "new\n");
    await overlay.undo();
    assert.ok(!fs.existsSync(path));
    fs.writeFileSync(path, "the host's");
    await assert.rejects(overlay.apply(), { name: "ConflictError", paths: [path] });
    await overlay.discard();
    await assert.rejects(overlay.diff(), { name: "RefusedError" });
  });

  test(`a session's overlay is restored and forked on ${via}`, async (context) => {
    const overlay = await Overlay.create(`attempt-${via}`);
    const { session, directory } = await startSession(context, via, { overlay: overlay.name });
    await session.run("echo first >file");
    await overlay.snapshot("first");
    await session.run("echo second >file");
    const fork = await overlay.fork(`fork-${via}`);
    await overlay.restore("first");
    assert.equal((await session.run("cat file")).stdout, "first\n");
    const { sandbox } = createSandbox(via, { overlay: fork.name, write: directory, cwd: directory });
    assert.equal((await sandbox.run("cat file")).stdout, "second\n");
    const expectedInfo = { name: overlay.name, trees: [directory], snapshots: ["first"], isInUse: true };
    assert.deepEqual(await overlay.getInfo(), expectedInfo);
    await overlay.removeSnapshot("first");
    assert.deepEqual((await Overlay.list()).find(({ name }) => name === overlay.name).snapshots, []);
  });
}
