// The types of options and records.

/** An argument vector, or a script for `bash -c`. */
export type Command = readonly string[] | string;
export type Backend = "helper" | "userns" | "landlock";
type List<T> = T | readonly T[];
/** A number of bytes, or text such as `"512M"`. */
type Size = number | string;

/** The keys of `ravelin run --config`, in camel case. Nothing is granted by default. */
export interface Rules {
  read?: List<string>;
  write?: List<string>;
  /** `SOURCE:TARGET[:ro]` */
  mount?: List<string>;
  deny?: List<string>;
  mask?: List<string>;
  denyExcept?: List<string>;
  allowDebugging?: boolean;
  net?: List<string>;
  socket?: List<string>;
  publish?: List<number | string>;
  /** Lets a session that starts with no network rule add hosts and ports. */
  allowAdditions?: boolean;
  secret?: List<string>;
  profile?: List<string>;
  home?: string;
  /** Values, or a list of `NAME=VALUE` and of names to pass from this process. */
  env?: Record<string, string> | readonly string[];
  cwd?: string;
  timeoutMs?: number;
  idleMs?: number;
  memory?: Size;
  tmpSize?: Size;
  pids?: number;
  cpus?: number;
  overlay?: string;
  overlaySize?: Size;
  image?: string;
  root?: boolean;
  via?: Backend | "auto";
  requireKind?: string;
  bestEffort?: boolean;
}

export interface TerminalSize {
  rows: number;
  columns: number;
}

export interface AbortOptions {
  signal?: AbortSignal;
}

export interface CommandOptions {
  env?: Record<string, string>;
  cwd?: string;
  timeoutMs?: number;
  /** How many bytes of each stream the result keeps, or of a detached command's log. */
  maxOutput?: number;
}

export interface AttachedOptions extends CommandOptions {
  /** Sends standard error to standard output, in order. */
  mergeStderr?: boolean;
  /** Runs the command on a terminal, whose output is `stdout`. */
  pty?: TerminalSize;
  /** Kills the command and its descendants. The call then rejects with the signal's reason. */
  signal?: AbortSignal;
}

export interface RunOptions extends AttachedOptions {
  stdin?: string | Uint8Array;
  /** The command waits while a promise that this returns is pending. */
  onStdout?: (text: string) => unknown;
  onStderr?: (text: string) => unknown;
  /** Rejects with a `CommandError` unless the exit code is 0. */
  check?: boolean;
}

export interface SpawnOptions extends AttachedOptions {
  /** Opens standard input. A terminal always takes input. */
  stdin?: boolean;
}

export interface StartOptions {
  /** The default is a random name. */
  name?: string;
  /** Lets the session outlive this process. */
  detached?: boolean;
}

export type Outcome = "exited" | "signaled" | "timeout" | "out-of-memory" | "exec-failed";

export interface Denial {
  operation: string;
  path: string;
  rule: string;
  remedy: string;
}

/** What `ravelin run --report` writes, with its keys in camel case. */
export interface Report {
  version: number;
  outcome: Outcome;
  code: number;
  signal: number | null;
  reason: string | null;
  via: Backend;
  kind: string | null;
  layers: {
    namespaces: string[];
    landlock: number | null;
    seccomp: boolean;
    noNewPrivs: boolean;
    cgroup: string[];
    broker: string[];
  };
  warnings: string[];
  /** `null` if none was recorded, but the kernel may have denied something unobserved. */
  denials: Denial[] | null;
  maskingCount: number;
  ports?: PublishedPort[];
  usage: { wallSeconds: number; userSeconds: number; systemSeconds: number; maxRssBytes: number };
  overlay?: { name: string; changedPaths: string[]; changeCount: number };
}

export interface SessionInfo {
  name: string;
  via: Backend;
  ageMs: number;
  commandCount: number;
}

export interface DetachedInfo {
  id: number;
  commandLine: string;
  ageMs: number;
  isRunning: boolean;
}

export interface LogChunk {
  /** Standard output and standard error, in order. */
  data: Buffer;
  /** How many bytes after the requested offset the log no longer has. */
  droppedBytes: number;
  nextOffset: number;
  /** Whether the command has exited, and this chunk reaches the end. */
  isComplete: boolean;
}

export interface PublishedPort {
  port: number;
  hostPort: number;
  allowsAllUsers: boolean;
}

export interface FileInfo {
  type: "file" | "directory" | "symlink" | "other";
  size: number;
  mode: number;
  uid: number;
  gid: number;
  mtimeMs: number;
  symlinkTarget: string | null;
}

export interface DirectoryEntry extends FileInfo {
  name: string;
}

export interface WriteOptions extends AbortOptions {
  append?: boolean;
  /** Fails if the file exists. */
  createNew?: boolean;
  /** The default is true. */
  createParents?: boolean;
  mode?: number;
}

export type ErrorCode =
  | "exceeds-policy"
  | "unauthorized"
  | "untrusted"
  | "invalid-request"
  | "unsupported"
  | "try-again"
  | "setup-failed"
  | "session-gone"
  | "session-exists"
  | "lost"
  | "io"
  | "file"
  | "conflict"
  | "command-failed";

export type FileErrorKind =
  | "not-found"
  | "denied"
  | "is-a-directory"
  | "not-a-directory"
  | "already-exists"
  | "directory-not-empty"
  | "not-a-regular-file"
  | "too-large"
  | "no-space"
  | "invalid-path"
  | "timed-out"
  | "other";

export interface OverlayInfo {
  name: string;
  trees: string[];
  snapshots: string[];
  isInUse: boolean;
}

/** An entry of `ravelin overlay diff --json`, with its keys in camel case. */
export interface Change {
  path: string;
  status: "added" | "modified" | "deleted" | "renamed" | "mode-changed";
  oldPath: string | null;
  fileType: "file" | "directory" | "symlink" | "fifo" | "socket" | "device";
  /** Octal, as in `"0644"`. */
  oldMode: string | null;
  newMode: string | null;
  autorun: "git" | "editor" | "build" | null;
  hasConflict: boolean;
}

export interface ApplyOptions {
  /** The default is every change. */
  paths?: string[];
  exclude?: string[];
  /** Lifts the rules for git's and editors' files at these paths. */
  allow?: string[];
  /** Overwrites what the host changed meanwhile. */
  force?: boolean;
}

export interface ImageInfo {
  name: string;
  id: string;
  size: number;
  layerCount: number;
  env: string[];
  workingDirectory: string | null;
  user: string;
}
