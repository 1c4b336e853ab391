// The name server and hosts of the simulated internet. They run in its directory, append each
// request to the file `log`, and exit at EOF on standard input.

import { spawn } from "node:child_process";
import { createHash } from "node:crypto";
import dgram from "node:dgram";
import { EventEmitter, once } from "node:events";
import fs from "node:fs";
import http from "node:http";
import http2 from "node:http2";
import net from "node:net";
import { Readable } from "node:stream";
import { setTimeout } from "node:timers/promises";
import tls from "node:tls";
import zlib from "node:zlib";

/** The value that api.test requires in the Authorization header. */
const TOKEN = process.argv[2];
const releases = new EventEmitter();

/** @param {unknown[]} fields */
function log(...fields) {
  fs.appendFileSync("log", `${fields.join(" ")}\n`);
}

const PUBLIC = [11, 0, 0, 1];
const PRIVATE = [10, 0, 0, 1];
/** @type {Record<string, number[][]>} */
const ZONE = {
  "intranet.test": [PRIVATE],
  "loop.test": [[127, 0, 0, 1]],
  "zero.test": [[0, 0, 0, 0]],
  "mapped.test": [[...Array(10).fill(0), 255, 255, ...PRIVATE]],
  "mixed.test": [PRIVATE, PUBLIC],
  "six.test": [[0x26, ...Array(14).fill(0), 1]],
  "missing.test": [],
};
const seen = new Set();

/** @param {string} name @param {boolean} six @returns {number[][]} */
function resolveAddresses(name, six) {
  const rebound = name.startsWith("rebinding") && seen.has(name);
  if (!six) seen.add(name);
  const all = ZONE[name] ?? [rebound ? PRIVATE : PUBLIC];
  return all.filter((address) => address.length === (six ? 16 : 4));
}

const dns = dgram.createSocket("udp4", (query, client) => {
  const labels = [];
  let offset = 12;
  for (; query[offset]; offset += query[offset] + 1) labels.push(query.subarray(offset + 1, offset + 1 + query[offset]));
  const name = labels.join(".");
  const type = query[offset + 2];
  log("dns", name);
  if (name.startsWith("unanswered")) return;
  const found = resolveAddresses(name, type === 28);
  const head = [query[0], query[1], 0x85, 0x80, 0, 1, 0, found.length, 0, 0, 0, 0];
  const records = found.flatMap((one) => [0xc0, 12, 0, type, 0, 1, 0, 0, 0, 0, 0, one.length, ...one]);
  const reply = Buffer.from([...head, ...query.subarray(12, offset + 5), ...records]);
  dns.send(reply, client.port, client.address);
});

/** @param {number} megabytes */
function* generateZeros(megabytes) {
  for (let sent = 0; sent < megabytes; sent++) yield Buffer.alloc(1 << 20);
}

/** @typedef {(request: http.IncomingMessage, response: http.ServerResponse, query: URLSearchParams, token: string) => unknown} Route */
/** @type {Record<string, Route>} */
const ROUTES = {
  "/address": (request, response) => response.end(request.socket.localAddress?.replace("::ffff:", "")),
  "/redirect": (_, response, query) => response.writeHead(302, { location: `${query.get("to")}` }).end(),
  "/download": (_, response, query) => Readable.from(generateZeros(Number(query.get("megabytes")))).pipe(response),
  "/upload": async (request, response) => {
    const hash = createHash("sha256");
    for await (const chunk of request) hash.update(chunk);
    response.end(hash.digest("hex"));
  },
  // Its second event waits for a request to /release with the same query.
  "/events": async (_, response, query, token) => {
    const released = once(releases, `${query}`);
    response.write("data: first\n\n");
    await released;
    response.end(`data: ${token}\n\n`);
  },
  // Closes the connection gracefully, as servers do after some number of requests.
  "/last": (request, response) => {
    if (!(request instanceof http2.Http2ServerRequest)) return response.setHeader("connection", "close").end("last");
    request.stream.session?.close();
    // `response.end` would end the stream in a frame of its own, which Node 18 drops as it closes.
    request.stream.respond();
    return request.stream.end("last");
  },
  "/window": (request, response) =>
    response.end(`${request instanceof http2.Http2ServerRequest && request.stream.session?.remoteSettings.initialWindowSize}`),
  "/rows": (_, response) => response.writeHead(206, { "content-range": "0-1/9" }).end("two rows"),
  "/page": (_, response) => response.writeHead(206).end("a page"),
  "/parts": (_, response) => response.writeHead(206, { "content-type": "Multipart/Byteranges" }).end("parts"),
  "/upload-range": (request, response) => response.end(`${request.headers["x-ms-range"]} ${request.headers.range}`),
  "/cut": (_, response) => response.write("start", () => response.destroy(new Error("cut"))),
  "/release": (_, response, query) => response.end(`${releases.emit(`${query}`)}`),
  "/echo": (_, response, __, token) => response.writeHead(200, { "x-echo": token }).end(`<${token}>`),
  "/echo/encoded": (_, response, __, token) => {
    const bytes = Buffer.from(token);
    response.end(`${bytes.toString("base64")} ${bytes.toString("hex")} ${encodeURIComponent(token)}`);
  },
  "/echo/escaped": (_, response, __, token) =>
    response.end(`${token.replace("+", "\\u002B")} ${token.replace("/", "%2f")}`),
  "/echo/slowly": async (_, response, __, token) => {
    for (const letter of `<${token}>`) await setTimeout(1, response.write(letter));
    response.end();
  },
  "/echo/gzip": (_, response, __, token) =>
    response.writeHead(200, { "content-encoding": "gzip" }).end(zlib.gzipSync(`<${token}>`)),
  "/echo/brotli": (_, response, __, token) =>
    response.writeHead(200, { "content-encoding": "br" }).end(zlib.brotliCompressSync(`<${token}>`)),
  "/echo/trailer": (_, response, __, token) => {
    response.writeHead(200, { trailer: "x-echo" }).write("body");
    response.addTrailers({ "x-echo": token });
    response.end();
  },
  "/echo/range": (request, response, _, token) => {
    const text = `${"-".repeat(200)}<${token}>${"-".repeat(200)}`;
    const { "x-ms-range": azure, "request-range": old, range: usual } = request.headers;
    const [first, requestedLast] = `${azure ?? old ?? usual}`.split("=")[1].split("-").map(Number);
    const last = Math.min(requestedLast, text.length - 1);
    const range = `bytes ${first}-${last}/${text.length}`;
    const part = text.slice(first, last + 1);
    const digest = `sha-256=:${createHash("sha256").update(part).digest("base64")}:`;
    if (request.headers["x-ms-range-get-content-md5"]) response.setHeader("x-asked", "checksum");
    response.writeHead(206, { "content-range": range, "content-digest": digest }).write(part);
    response.addTrailers({ "content-digest": digest });
    response.end();
  },
};

/** Git's smart protocol. @param {http.IncomingMessage} request @param {http.ServerResponse} response @param {string} repository @param {string} service */
function serveGit(request, response, repository, service) {
  const flags = ["--stateless-rpc"];
  const kind = request.method === "GET" ? "advertisement" : "result";
  response.setHeader("content-type", `application/x-${service}-${kind}`);
  if (request.method === "GET") {
    const line = `# service=${service}\n`;
    response.write(`${(line.length + 4).toString(16).padStart(4, "0")}${line}0000`);
    flags.push("--advertise-refs");
  }
  const child = spawn("git", [service.slice(4), ...flags, repository]);
  request.pipe(child.stdin).on("error", () => {});
  child.stdout.pipe(response);
}

/** @param {http.IncomingMessage} request @param {http.ServerResponse} response */
async function handleRequest(request, response) {
  const { hostname, pathname, searchParams } = new URL(
    `http://${request.headers[":authority"] ?? request.headers.host}${request.url}`,
  );
  const token = request.headers.authorization ?? "";
  log(`http/${request.httpVersion}`, hostname, request.url, token, request.headers["x-other"] ?? "");
  if (ROUTES[pathname]) return ROUTES[pathname](request, response, searchParams, token);
  const basic = Buffer.from(token.slice("Basic ".length), "base64");
  if (hostname === "api.test" && !token.endsWith(TOKEN) && !basic.includes(TOKEN)) {
    return response.writeHead(401, { "www-authenticate": 'Basic realm="api"' }).end();
  }
  if (pathname === "/") return response.end(`from ${hostname}`);
  if (pathname.startsWith("/repo.git/")) {
    const service = searchParams.get("service") ?? pathname.slice("/repo.git/".length);
    return serveGit(request, response, `www/${hostname}/repo.git`, service);
  }
  const file = `www/${hostname}${pathname.replace(/\/$/, "/index.html")}`;
  if (!fs.existsSync(file)) return response.writeHead(404).end();
  if (file.endsWith(".html")) response.setHeader("content-type", "text/html");
  return response.end(fs.readFileSync(file));
}

/** Sends the Authorization header back as one WebSocket message. @param {http.IncomingMessage} request @param {net.Socket} socket */
function upgrade(request, socket) {
  const token = request.headers.authorization ?? "";
  socket.write("HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n");
  socket.once("data", () => socket.end(Buffer.from([0x81, token.length, ...Buffer.from(token)])));
  socket.on("error", () => {});
}

/** @param {string} name */
function readCredentials(name) {
  return { key: fs.readFileSync(`${name}.key`), cert: fs.readFileSync(`${name}.pem`) };
}

/** @param {http.IncomingMessage} request @param {http.ServerResponse} response */
function listener(request, response) {
  handleRequest(request, response).catch(() => response.destroy());
}

const https = http2.createSecureServer({
  ...readCredentials("public"),
  allowHTTP1: true,
  SNICallback: (name, done) => {
    log("tls", name);
    const authority = ["api.test", "localhost"].includes(name) ? "private" : "public";
    done(null, tls.createSecureContext(readCredentials(authority)));
  },
});

/** Sends a greeting, then the number of bytes received once the client has half-closed. */
const counter = net.createServer({ allowHalfOpen: true }, (socket) => {
  socket.write("ready\n");
  socket.on("error", () => {}).resume();
  socket.on("end", () => {
    log("counted", socket.bytesRead);
    socket.end(`${socket.bytesRead}\n`);
  });
});

const servers = [
  dns.bind(53, "127.0.0.53"),
  http.createServer(listener).listen(80),
  http.createServer(listener).listen(8080),
  https.on("request", listener).on("upgrade", upgrade).listen(443),
  counter.listen(7000),
];
await Promise.all(servers.map((server) => once(server, "listening")));
console.log("listening");
process.stdin.on("end", () => process.exit()).resume();
