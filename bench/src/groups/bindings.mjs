// Measures the npm package for the `bindings` group, and prints one JSON object.

import { execFile } from "node:child_process";
import { promisify } from "node:util";

const { Sandbox } = await import(`${process.env.RAVELIN_PACKAGES}/node/ravelin/bindings/node/lib/index.mjs`);
const roundCount = Number(process.argv[2]);
const fileBytes = roundCount < 10 ? 32 << 20 : 1 << 30;
const sessionCount = roundCount < 10 ? 20 : 500;

/** @param {() => Promise<unknown>} action */
async function measureSeconds(action) {
  const start = performance.now();
  await action();
  return (performance.now() - start) / 1000;
}

/** @param {number[]} samples */
function getMedian(samples) {
  return samples.sort((first, second) => first - second)[samples.length >> 1];
}

const sandbox = new Sandbox({ via: "userns", write: "." });
const session = await sandbox.start();
const nativeSamples = [];
const sessionSamples = [];
for (let round = 0; round < roundCount; round++) {
  nativeSamples.push(await measureSeconds(() => promisify(execFile)("true")));
  sessionSamples.push(await measureSeconds(() => session.run(["true"], { check: true })));
}

const initialRss = process.memoryUsage.rss();
const chunk = Buffer.alloc(1 << 20, 1);
const writeSeconds = await measureSeconds(() => session.files.write("large", Array(fileBytes >> 20).fill(chunk)));
let readBytes = 0;
const readSeconds = await measureSeconds(async () => {
  for await (const data of await session.files.readStream("large")) readBytes += data.length;
});
if (readBytes !== fileBytes) throw new Error(`read ${readBytes} bytes, expected ${fileBytes}`);
const rssGrowth = process.resourceUsage().maxRSS * 1024 - initialRss;
await session.files.remove("large");
await session.stop();

const concurrentSeconds = await measureSeconds(async () => {
  const sessions = await Promise.all(Array.from({ length: sessionCount }, () => sandbox.start()));
  await Promise.all(sessions.map((concurrent) => concurrent.run(["true"], { check: true })));
  await Promise.all(sessions.map((concurrent) => concurrent.stop()));
});

console.log(
  JSON.stringify({
    native_seconds: getMedian(nativeSamples),
    session_seconds: getMedian(sessionSamples),
    write_bytes_per_second: fileBytes / writeSeconds,
    read_bytes_per_second: fileBytes / readSeconds,
    rss_growth_bytes: Math.max(0, rssGrowth),
    concurrent_sessions_seconds: concurrentSeconds,
  }),
);
