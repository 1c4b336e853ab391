import assert from "node:assert/strict";
import { test } from "node:test";
import { importImage, listImages, pullImage, removeImage } from "ravelin";
import { BACKENDS, createSandbox, TEST_ROOT } from "./fixture.mjs";

test("an image is imported, run as root and removed", async () => {
  const image = await importImage(`${TEST_ROOT}/busybox`, "tools:1");
  assert.ok(image.layerCount > 0);
  assert.deepEqual(await listImages(), [image]);
  for (const via of BACKENDS) {
    const { sandbox } = createSandbox(via, { image: image.name, root: true });
    const result = await sandbox.run(["sh", "-ec", "touch /bin/new; id -u; ! test -e /usr/bin/bash"], { check: true });
    assert.equal(result.stdout, "0\n");
  }
  await removeImage(image.name);
  assert.deepEqual(await listImages(), []);
  await assert.rejects(pullImage("not a reference"), { code: "invalid-request" });
});
