// A mock of Anthropic's Messages API and OpenAI's Responses API, which replays a list of tool calls.

import { once } from "node:events";
import fs from "node:fs";
import https from "node:https";
import { text } from "node:stream/consumers";
import { TEST_ROOT } from "./workspace.mjs";

/** The value that scripts/test-node seals, and that tests export. */
export const API_KEY = "dummy-api-key-0123456789";
export const FINAL_MESSAGE = "The turn is complete.";

/** @typedef {{ name: string, input: object | string }} ToolCall */
/** @typedef {{ type: string, [key: string]: unknown }} StreamEvent */

export class MockModelApi {
  /** @type {ToolCall[]} The model's remaining calls. After the last it sends `FINAL_MESSAGE`. */
  #toolCalls = [];
  /** @type {string[]} The bodies of the authorized requests. */
  requestBodies = [];
  #server = https.createServer({
    key: fs.readFileSync(`${TEST_ROOT}/server.key`),
    cert: fs.readFileSync(`${TEST_ROOT}/server.pem`),
  });

  /** @param {ToolCall[]} toolCalls The calls of the next turn. */
  replay(toolCalls) {
    this.#toolCalls = toolCalls;
    this.requestBodies = [];
  }

  async listen() {
    // Codex falls back to HTTP at once after this status.
    this.#server.on("upgrade", (_, socket) => socket.end("HTTP/1.1 426 Upgrade Required\r\ncontent-length: 0\r\n\r\n"));
    this.#server.on("request", async (request, response) => {
      const body = await text(request).catch(() => "");
      const route = `${request.method} ${request.url?.split("?")[0]}`;
      const isAnthropic = route === "POST /v1/messages";
      if (!isAnthropic && route !== "POST /v1/responses") return response.writeHead(404).end();
      const { authorization, "x-api-key": apiKey } = request.headers;
      if (isAnthropic ? apiKey !== API_KEY : authorization !== `Bearer ${API_KEY}`) {
        return response.writeHead(401).end();
      }
      this.requestBodies.push(body);
      const { model, tools } = JSON.parse(body);
      const id = `mock${this.requestBodies.length}${Date.now()}`;
      // Claude Code also sends requests without tools, such as for a title.
      const events = isAnthropic
        ? buildMessagesEvents(id, model, tools?.length ? this.#toolCalls.shift() : undefined)
        : buildResponsesEvents(id, this.#toolCalls.shift());
      response.writeHead(200, { "content-type": "text/event-stream" });
      response.end(events.map((event) => `event: ${event.type}\ndata: ${JSON.stringify(event)}\n\n`).join(""));
    });
    await once(this.#server.listen(443, "11.0.0.1"), "listening");
  }

  close() {
    this.#server.close();
    this.#server.closeAllConnections();
  }
}

/**
 * @param {string} id
 * @param {string} model
 * @param {ToolCall | undefined} call
 * @returns {StreamEvent[]}
 */
function buildMessagesEvents(id, model, call) {
  const usage = { input_tokens: 1, output_tokens: 1 };
  const message = { id: `msg_${id}`, type: "message", role: "assistant", model, content: [], usage };
  const block = call ? { type: "tool_use", id: `toolu_${id}`, name: call.name, input: {} } : { type: "text", text: "" };
  const delta = call
    ? { type: "input_json_delta", partial_json: JSON.stringify(call.input) }
    : { type: "text_delta", text: FINAL_MESSAGE };
  return [
    { type: "message_start", message },
    { type: "content_block_start", index: 0, content_block: block },
    { type: "content_block_delta", index: 0, delta },
    { type: "content_block_stop", index: 0 },
    { type: "message_delta", delta: { stop_reason: call ? "tool_use" : "end_turn" }, usage },
    { type: "message_stop" },
  ];
}

/**
 * @param {string} id
 * @param {ToolCall | undefined} call
 * @returns {StreamEvent[]}
 */
function buildResponsesEvents(id, call) {
  /** @type {object} */
  let item = { type: "message", id: `msg_${id}`, role: "assistant", content: [{ type: "output_text", text: FINAL_MESSAGE }] };
  if (typeof call?.input === "string") {
    item = { type: "custom_tool_call", call_id: `call_${id}`, name: call.name, input: call.input };
  } else if (call) {
    item = { type: "function_call", call_id: `call_${id}`, name: call.name, arguments: JSON.stringify(call.input) };
  }
  const usage = { input_tokens: 1, output_tokens: 1, total_tokens: 2 };
  return [
    { type: "response.created", response: { id: `resp_${id}` } },
    { type: "response.output_item.done", item },
    { type: "response.completed", response: { id: `resp_${id}`, usage } },
  ];
}
