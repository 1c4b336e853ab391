import { Readable } from "node:stream";
import { FileError, unwrapValue } from "./errors.mjs";
import { checkOptionKeys, checkRange, parseRecord, toBuffer } from "./records.mjs";

/** @import native from "./native.mjs" */
/** @import { AbortOptions, DirectoryEntry, FileInfo, WriteOptions } from "./types.mjs" */

const CHUNK_BYTES = 1 << 20;

/** A session's files. Each call runs inside the sandbox, under its rules, and fails with a `FileError`. */
export class Files {
  #handle;

  /** @param {native.Files} handle */
  constructor(handle) {
    this.#handle = handle;
  }

  /**
   * Reads a file of up to 256 MiB as UTF-8.
   * @param {string} path
   */
  async read(path) {
    return (await this.readBytes(path)).toString();
  }

  /** @param {string} path */
  async readBytes(path) {
    return unwrapValue(await this.#handle.read(path));
  }

  /**
   * Opens a file of any size as a stream.
   * @param {string} path
   * @param {AbortOptions} options
   */
  async readStream(path, { signal } = {}) {
    signal?.throwIfAborted();
    const reader = unwrapValue(await this.#handle.open(path));
    return new Readable({
      signal,
      highWaterMark: CHUNK_BYTES,
      read() {
        const buffer = Buffer.alloc(CHUNK_BYTES);
        reader
          .read(buffer)
          .then(unwrapValue)
          .then(
            (length) => this.push(length ? buffer.subarray(0, length) : null),
            (error) => this.destroy(error),
          );
      },
      destroy: (error, callback) => reader.close().then(() => callback(error)),
    });
  }

  /**
   * Creates or replaces a file. A stream is written in constant memory.
   * @param {string} path
   * @param {string | Uint8Array | AsyncIterable<string | Uint8Array> | Iterable<string | Uint8Array>} data
   * @param {WriteOptions} options
   */
  async write(path, data, options = {}) {
    checkOptionKeys(options, ["append", "createNew", "createParents", "mode", "signal"]);
    const { append = false, createNew = false, createParents = true, mode, signal } = options;
    checkRange("mode", mode, 0, 0o7777);
    signal?.throwIfAborted();
    const nativeOptions = { append, createNew, createParents, mode };
    // Anything but an iterable is rejected by `toBuffer`, before the file is truncated.
    if (typeof data === "string" || data instanceof Uint8Array || !isIterable(data)) {
      unwrapValue(await this.#handle.write(path, toBuffer(data), nativeOptions));
      return;
    }
    const writer = unwrapValue(await this.#handle.create(path, nativeOptions));
    try {
      for await (const chunk of data) {
        signal?.throwIfAborted();
        unwrapValue(await writer.write(toBuffer(chunk)));
      }
      unwrapValue(await writer.finish());
    } finally {
      await writer.close();
    }
  }

  /**
   * Lists a directory, sorted by name.
   * @param {string} path
   * @returns {Promise<DirectoryEntry[]>}
   */
  async list(path) {
    return parseRecord(await this.#handle.list(path));
  }

  /**
   * @param {string} path
   * @returns {Promise<FileInfo>}
   */
  async getInfo(path, { followSymlinks = true } = {}) {
    return parseRecord(await this.#handle.getInfo(path, followSymlinks));
  }

  /** @param {string} path */
  async exists(path) {
    try {
      await this.getInfo(path);
      return true;
    } catch (error) {
      if (error instanceof FileError && ["not-found", "not-a-directory"].includes(error.kind)) return false;
      throw error;
    }
  }

  /** @param {string} path */
  async remove(path, { recursive = false } = {}) {
    unwrapValue(await this.#handle.remove(path, recursive));
  }

  /**
   * @param {string} source
   * @param {string} destination
   */
  async rename(source, destination) {
    unwrapValue(await this.#handle.rename(source, destination));
  }

  /**
   * Creates a directory and its parents, unless it exists.
   * @param {string} path
   */
  async makeDir(path) {
    unwrapValue(await this.#handle.createDirectories(path));
  }

  /**
   * Copies a file or a tree of the host to `destination`, which is the copy's own path.
   * @param {string} hostSource
   * @param {string} destination
   */
  async upload(hostSource, destination) {
    unwrapValue(await this.#handle.copyIn(hostSource, destination));
  }

  /**
   * @param {string} source
   * @param {string} hostDestination
   */
  async download(source, hostDestination) {
    unwrapValue(await this.#handle.copyOut(source, hostDestination));
  }
}

/**
 * @param {unknown} value
 * @returns {value is AsyncIterable<unknown> | Iterable<unknown>}
 */
function isIterable(value) {
  return !ArrayBuffer.isView(value) && (Symbol.asyncIterator in Object(value) || Symbol.iterator in Object(value));
}
