const IS_NODE = Boolean(globalThis.process?.versions?.node);

/** By a name that is not a literal, so that bundlers for browsers leave it alone. */
const nodeModule = (name) => import(/* webpackIgnore: true */ /* @vite-ignore */ `node:${name}`);

/** The pieces of a URL, a path in Node, a Response or bytes. */
async function* piecesOf(source, label) {
  try {
    if (source instanceof ArrayBuffer) return yield new Uint8Array(source);
    if (ArrayBuffer.isView(source)) {
      return yield new Uint8Array(source.buffer, source.byteOffset, source.byteLength);
    }
    if (IS_NODE && !(source instanceof Response) && !/^(https?|data|blob):/.test(source)) {
      const path = /^file:/.test(source) ? new URL(source) : source;
      return yield* (await nodeModule("fs")).createReadStream(path, { highWaterMark: 1 << 20 });
    }
    const response = source instanceof Response ? source : await fetch(source);
    if (!response.ok) throw new Error(`HTTP status ${response.status}`);
    const reader = response.body.getReader();
    try {
      for (let next; !(next = await reader.read()).done; ) yield next.value;
    } finally {
      reader.cancel().catch(() => {});
    }
  } catch (cause) {
    throw new Error(`cannot read ${label}: ${cause.message}`, { cause });
  }
}

function labelOf(what, source) {
  return typeof source === "string" || source instanceof URL ? `${what} '${source}'` : what;
}

/** Whether the engine accepts a function that holds f32x4.relaxed_madd. */
function hasRelaxedSimd() {
  const header = [0, 97, 115, 109, 1, 0, 0, 0];
  const types = [1, 6, 1, 0x60, 1, 0x7b, 1, 0x7b];
  const code = [10, 13, 1, 11, 0, 0x20, 0, 0x20, 0, 0x20, 0, 0xfd, 0x85, 2, 0x0b];
  return WebAssembly.validate(new Uint8Array([...header, ...types, 3, 2, 1, 0, ...code]));
}

async function compileCode(source, seal) {
  const label = labelOf("the code", source);
  const pieces = [];
  for await (const piece of piecesOf(source, label)) pieces.push(piece);
  const bytes = new Uint8Array(await new Blob(pieces).arrayBuffer());
  if (String.fromCharCode(...bytes.subarray(-seal.length)) !== seal) {
    throw new Error(`${label} is not this module's: its files must come from one export`);
  }
  try {
    return await WebAssembly.compile(bytes);
  } catch (cause) {
    throw new Error(`cannot compile ${label}, which needs SIMD: ${cause.message}`, { cause });
  }
}

/** Into `place`, which is as long as the file: the weights, and then their stamp. */
async function readWeights(source, place, onProgress) {
  const label = labelOf("the weights", source);
  const foreign = (why) => new Error(`${label} are not this model's: ${why}`);
  const total = place.length;
  let loaded = 0;
  for await (const piece of piecesOf(source, label)) {
    if (loaded + piece.length > total) throw foreign(`there are more than ${total} bytes`);
    place.set(piece, loaded);
    loaded += piece.length;
    onProgress?.({ loaded, total });
  }
  if (loaded < total) throw foreign(`there are ${loaded} bytes, and not ${total}`);
  const { size, stamp } = MODEL.weights;
  if (String.fromCharCode(...place.subarray(size)) !== stamp) throw foreign("the stamp differs");
}
