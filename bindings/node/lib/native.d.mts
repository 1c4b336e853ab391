// The addon's interface, which ../src implements. A string that a call returns is JSON.

import type { ApplyOptions, LogChunk, TerminalSize } from "./types.mjs";

declare namespace native {
  type Fallible<T> = T | Failure;
  type Pending<T> = Promise<Fallible<T>>;

  class Failure {
    readonly fields: string;
  }
  class Cancellation {
    cancel(): void;
  }

  interface CommandSpec {
    program: string;
    args: string[];
    env?: Record<string, string>;
    cwd?: string;
    timeoutMs?: number;
    maxOutput?: number;
    mergeStderr?: boolean;
    hasStdin: boolean;
    pty?: TerminalSize;
  }
  type ProcessEvent = { name: "stdout" | "stderr"; data: Buffer } | { name: "drain" | "exit" | "unknown" };
  interface ProcessOutput {
    stdout: Buffer;
    stderr: Buffer;
    stdoutTruncated: boolean;
    stderrTruncated: boolean;
    report: string;
  }
  interface Process {
    readEvent(): Pending<ProcessEvent>;
    takeOutput(): Fallible<ProcessOutput>;
    writeInput(bytes: Uint8Array): Fallible<boolean>;
    closeInput(): void;
    sendSignal(signal: number): Fallible<undefined>;
    resize(size: TerminalSize): Fallible<undefined>;
    explainFailure(): Pending<string[]>;
  }
  interface Launcher {
    startProcess(spec: CommandSpec): Pending<Process>;
  }

  function createSandbox(rules: string): Fallible<Sandbox>;
  function loadSandbox(path: string): Fallible<Sandbox>;
  interface Sandbox extends Launcher {
    startSession(name: string, isDetached: boolean): Pending<Session>;
  }

  function openSession(name: string): Session;
  function listSessions(): Pending<string>;
  interface Session extends Launcher {
    isRunning(): Pending<boolean>;
    stop(): Pending<undefined>;
    getFiles(): Files;
    spawnDetached(spec: CommandSpec): Pending<DetachedCommand>;
    getDetached(id: number): DetachedCommand;
    listDetached(): Pending<string>;
    addNet(rule: string): Pending<undefined>;
    addPort(port: number, hostPort: number, allowsAllUsers: boolean): Pending<number>;
    listPorts(): Pending<string>;
  }
  interface DetachedCommand {
    getId(): number;
    readLog(offset: number): Pending<LogChunk>;
    followLog(offset: number, cancellation: Cancellation): Pending<LogChunk>;
    wait(cancellation: Cancellation): Pending<string>;
    sendSignal(signal: number): Pending<undefined>;
  }

  interface WriteOptions {
    createParents: boolean;
    append: boolean;
    createNew: boolean;
    mode?: number;
  }
  interface Files {
    read(path: string): Pending<Buffer>;
    write(path: string, contents: Buffer, options: WriteOptions): Pending<undefined>;
    open(path: string): Pending<FileReader>;
    create(path: string, options: WriteOptions): Pending<FileWriter>;
    list(path: string): Pending<string>;
    getInfo(path: string, followsSymlinks: boolean): Pending<string>;
    remove(path: string, isRecursive: boolean): Pending<undefined>;
    rename(source: string, destination: string): Pending<undefined>;
    createDirectories(path: string): Pending<undefined>;
    copyIn(source: string, destination: string): Pending<undefined>;
    copyOut(source: string, destination: string): Pending<undefined>;
  }
  interface FileReader {
    read(buffer: Buffer): Pending<number>;
    close(): Promise<void>;
  }
  interface FileWriter {
    write(bytes: Buffer): Pending<undefined>;
    finish(): Pending<undefined>;
    close(): Promise<void>;
  }

  function listOverlays(): Pending<string>;
  class Overlay {
    constructor(name: string);
    create(): Pending<undefined>;
    getInfo(): Pending<string>;
    snapshot(tag: string): Pending<undefined>;
    restore(tag: string): Pending<undefined>;
    removeSnapshot(tag: string): Pending<undefined>;
    fork(newName: string): Pending<undefined>;
    discard(): Pending<undefined>;
    diff(): Pending<string>;
    createPatch(paths?: string[]): Pending<Buffer>;
    apply(options: ApplyOptions): Pending<string>;
    undo(force: boolean): Pending<undefined>;
  }

  function pullImage(reference: string): Pending<string>;
  function importImage(path: string, name?: string): Pending<string>;
  function listImages(): Pending<string>;
  function removeImage(source: string): Pending<undefined>;
}

export default native;
