// Starts a command, and delivers its events.

import { StringDecoder } from "node:string_decoder";
import { CommandError, unwrapValue } from "./errors.mjs";
import { checkOptionKeys, checkRange, getSignalNumber, toBuffer } from "./records.mjs";
import { Result } from "./result.mjs";

/** @import native from "./native.mjs" */
/** @import { AttachedOptions, Command, RunOptions, TerminalSize } from "./types.mjs" */

export const COMMAND_OPTION_KEYS = ["env", "cwd", "timeoutMs", "maxOutput"];
export const SPAWN_OPTION_KEYS = [...COMMAND_OPTION_KEYS, "mergeStderr", "pty", "signal", "stdin"];
const RUN_OPTION_KEYS = [...SPAWN_OPTION_KEYS, "onStdout", "onStderr", "check"];

/** @param {TerminalSize} size */
export function checkTerminalSize({ rows, columns }) {
  checkRange("rows", rows ?? Number.NaN, 1, 65535);
  checkRange("columns", columns ?? Number.NaN, 1, 65535);
}

/**
 * @param {Command} command
 * @param {AttachedOptions} options
 * @param {boolean} hasStdin
 * @returns {native.CommandSpec}
 */
export function buildCommandSpec(command, { env, cwd, timeoutMs, maxOutput, mergeStderr, pty }, hasStdin) {
  const [program, ...args] = typeof command === "string" ? ["bash", "-c", command] : command;
  if (program === undefined) throw new TypeError("the command is an empty array");
  checkRange("timeoutMs", timeoutMs, 1);
  checkRange("maxOutput", maxOutput, 0);
  if (pty) checkTerminalSize(pty);
  return { program, args, env, cwd, timeoutMs, maxOutput, mergeStderr, pty, hasStdin };
}

/**
 * Calls `onEvent` until the command exits. If that throws or `signal` aborts, it kills the command,
 * waits for the exit and rejects.
 * @param {native.Process} handle
 * @param {AbortSignal | undefined} signal
 * @param {(event: native.ProcessEvent) => unknown} onEvent
 */
export async function dispatchEvents(handle, signal, onEvent) {
  /** @type {{ reason: unknown } | undefined} */
  let failure;
  /** @type {((value?: unknown) => void) | undefined} */
  let stopWaiting;
  const terminate = (/** @type {unknown} */ reason) => {
    failure ??= { reason };
    // This fails only if the sandbox has terminated, and then the next event fails too.
    handle.sendSignal(getSignalNumber("SIGKILL"));
    stopWaiting?.();
  };
  const onAbort = () => terminate(signal?.reason);
  if (signal?.aborted) onAbort();
  signal?.addEventListener("abort", onAbort);
  try {
    for (;;) {
      const event = unwrapValue(await handle.readEvent());
      if (event.name === "exit") break;
      if (failure) continue;
      await new Promise((resolve, reject) => {
        stopWaiting = resolve;
        Promise.resolve(onEvent(event)).then(resolve, reject);
      }).catch(terminate);
    }
  } finally {
    signal?.removeEventListener("abort", onAbort);
  }
  // Creating the result also releases the command's descriptors.
  const result = new Result(handle);
  if (failure) throw failure.reason;
  return result;
}

/**
 * @param {native.Launcher} launcher
 * @param {Command} command
 * @param {RunOptions} options
 */
export async function runCommand(launcher, command, options) {
  checkOptionKeys(options, RUN_OPTION_KEYS);
  options.signal?.throwIfAborted();
  const input = options.stdin === undefined ? undefined : toBuffer(options.stdin);
  const handle = unwrapValue(await launcher.startProcess(buildCommandSpec(command, options, input !== undefined)));
  if (input) {
    unwrapValue(handle.writeInput(input));
    handle.closeInput();
  }
  const callbacks = { stdout: options.onStdout, stderr: options.onStderr };
  const decoders = { stdout: new StringDecoder(), stderr: new StringDecoder() };
  const result = await dispatchEvents(handle, options.signal, (event) => {
    const text = "data" in event && callbacks[event.name] && decoders[event.name].write(event.data);
    return text && callbacks[event.name]?.(text);
  });
  for (const name of /** @type {const} */ (["stdout", "stderr"])) {
    const incompleteCharacter = decoders[name].end();
    if (incompleteCharacter) await callbacks[name]?.(incompleteCharacter);
  }
  if (options.check && result.exitCode !== 0) throw new CommandError(result);
  return result;
}
