import assert from "node:assert/strict";
import { createHash, randomBytes } from "node:crypto";
import fs from "node:fs";
import { buffer } from "node:stream/consumers";
import { test } from "node:test";
import { FileError } from "ravelin";
import { BACKENDS, startSession } from "./fixture.mjs";

for (const via of BACKENDS) {
  test(`files are written, listed, renamed and removed on ${via}`, async (context) => {
    const { session, directory } = await startSession(context, via);
    const { files } = session;
    await files.write("a/b.txt", "é", { mode: 0o600 });
    await files.write("a/b.txt", new Uint8Array([0, 33, 0]).subarray(1, 2), { append: true });
    assert.equal(await files.read("a/b.txt"), "é!");
    await files.rename("a/b.txt", "a/c.txt");
    await files.makeDir("a/d/e");
    await session.run("ln -s c.txt a/link");
    const entries = (await files.list("a")).map(({ name, type, symlinkTarget }) => [name, type, symlinkTarget]);
    assert.deepEqual(entries, [["c.txt", "file", null], ["d", "directory", null], ["link", "symlink", "c.txt"]]);
    const { size, mode, mtimeMs } = await files.getInfo("a/link");
    assert.deepEqual([size, mode], [3, 0o600]);
    assert.ok(Math.abs(mtimeMs - fs.statSync(`${directory}/a/c.txt`).mtimeMs) < 1);
    await files.upload(`${directory}/a`, "/tmp/copy");
    await files.download("/tmp/copy", `${directory}/../downloaded`);
    assert.equal(fs.readFileSync(`${directory}/../downloaded/link`, "utf8"), "é!");
    await files.remove("a", { recursive: true });
    assert.deepEqual([await files.exists("a"), await files.exists("/tmp/copy")], [false, true]);
  });

  test(`file errors have a kind on ${via}`, async (context) => {
    const { session } = await startSession(context, via);
    await session.run("ln -s .env link; echo kept >file");
    const isDenial = (error) =>
      error instanceof FileError && error.kind === "denied" && error.denials[0].rule === "--deny .env";
    await assert.rejects(session.files.read("link"), isDenial);
    await assert.rejects(session.files.readStream(".env"), isDenial);
    await assert.rejects(session.files.read("missing"), { code: "file", kind: "not-found" });
    await assert.rejects(session.files.read("."), { kind: "is-a-directory" });
    await assert.rejects(session.files.write("file", ["a"], { createNew: true }), { kind: "already-exists" });
    await assert.rejects(session.files.write("file", { not: "data" }), TypeError);
    assert.equal(await session.files.read("file"), "kept\n");
  });

  test(`a large file is streamed in both directions on ${via}`, async (context) => {
    const { session } = await startSession(context, via);
    const contents = randomBytes(5_000_001);
    await session.files.write("/tmp/file", new Blob([contents]).stream());
    const digest = createHash("sha256").update(contents).digest("hex");
    assert.equal((await session.run("sha256sum </tmp/file")).stdout, `${digest}  -\n`);
    assert.ok((await buffer(await session.files.readStream("/tmp/file"))).equals(contents));
    const controller = new AbortController();
    const stream = await session.files.readStream("/tmp/file", { signal: controller.signal });
    controller.abort();
    await assert.rejects(buffer(stream), { name: "AbortError" });
  });
}
