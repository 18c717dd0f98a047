const count = (dims) => (dims.includes(0) ? 0 : dims.reduce((a, b) => a * b, 1));
const bytesOf = (data) => new Uint8Array(data.buffer, data.byteOffset, data.byteLength);
const isOfType = (data, { type, array }) => {
  const name = ArrayBuffer.isView(data) && data[Symbol.toStringTag];
  if (name === "Float16Array") return type === "float16";
  return name === array || (name === "Uint8ClampedArray" && type === "uint8");
};

/** What the code cannot check for itself. Gives the tensor with its data in `info`'s array. */
function checkedTensor(info, tensor, side) {
  const wrong = (why) => new Error(`${side} '${info.name}': ${why}`);
  const { data, type = info.type, dims: given } = tensor ?? {};
  if (type !== info.type) throw wrong(`expected the type ${info.type}, got ${type}`);
  if (!isOfType(data, info)) {
    const got = data?.constructor?.name ?? data;
    throw wrong(`expected { data, dims } with data in a ${info.array}, got ${got}`);
  }
  const dims = Array.isArray(given) ? [...given] : [NaN];
  if (!dims.every((n) => Number.isSafeInteger(n) && n >= 0)) {
    throw wrong(`dims must be an array of sizes, got ${given}`);
  }
  const differs = (n, axis) => typeof n === "number" && n !== dims[axis];
  if (dims.length !== info.dims.length || info.dims.some(differs)) {
    throw wrong(`expected dims [${info.dims.join(", ")}], got [${dims.join(", ")}]`);
  }
  if (count(dims) !== data.length) {
    throw wrong(`dims [${dims.join(", ")}] need ${count(dims)} elements, got ${data.length}`);
  }
  return { data: new globalThis[info.array](data.buffer, data.byteOffset, data.length), dims };
}

/** The checked tensors by name: all of the inputs, and any of the states. */
function checkedFeeds(feeds) {
  const names = typeof feeds === "object" && feeds !== null ? Object.keys(feeds) : [];
  const checked = new Map();
  for (const [side, infos] of [["input", MODEL.inputs], ["state", MODEL.states]]) {
    for (const info of infos.filter(({ name }) => names.includes(name))) {
      checked.set(info.name, checkedTensor(info, feeds[info.name], side));
    }
  }
  if (checked.size < names.length || MODEL.inputs.some(({ name }) => !checked.has(name))) {
    const wanted = JSON.stringify(MODEL.inputs.map(({ name }) => name));
    throw new Error(`expected the inputs ${wanted}, got ${JSON.stringify(names)}`);
  }
  return checked;
}

/** Calls of the entry. Tensors are copied in and out, and working memory is kept between runs. */
class Runner {
  #machine;
  #context;
  #arguments;
  #dims;
  #shapes;

  constructor(machine, weights) {
    const ranks = (infos) => infos.reduce((total, { dims }) => total + dims.length, 0);
    this.#machine = machine;
    this.#context = machine.context(MODEL.slots);
    this.#arguments = machine.record(2 * MODEL.inputs.length + 2);
    this.#dims = machine.record(ranks(MODEL.inputs) + 1);
    this.#shapes = machine.record(ranks(MODEL.outputs));
    machine.set(this.#context, Context.TABLE, machine.table);
    machine.set(this.#context, Context.WEIGHTS, weights);
    machine.set(this.#context, Context.THREADS, machine.threads);
  }

  /** `keeper` is a stream's record, as its address and its count of words. */
  run(tensors, keeper) {
    const machine = this.#machine;
    const blocks = [];
    let [argument, dim] = [0, 0];
    const pass = (address, dims) => {
      machine.set(this.#arguments, argument++, address);
      machine.set(this.#arguments, argument++, this.#dims + dim * WORD);
      for (const n of dims) machine.set(this.#dims, dim++, n);
    };
    try {
      for (const { name } of MODEL.inputs) {
        const { data, dims } = tensors.get(name);
        blocks.push(this.#allocate(data.byteLength, `the input '${name}'`));
        machine.view(data.constructor, blocks.at(-1), data.length).set(data);
        pass(blocks.at(-1), dims);
      }
      if (keeper) pass(keeper.address, [keeper.words]);
      const status = machine.enter(this.#context, this.#arguments, this.#shapes);
      if (status !== Status.OK) throw this.#failure(status);
      return this.#outputs();
    } finally {
      for (const block of blocks) machine.free(block);
    }
  }

  #allocate(bytes, what) {
    try {
      return this.#machine.allocate(bytes, what);
    } catch {
      this.#machine.call(Table.RELEASE, this.#context, MODEL.slots);
      return this.#machine.allocate(bytes, what);
    }
  }

  #outputs() {
    const machine = this.#machine;
    let dim = 0;
    const entries = MODEL.outputs.map((info, slot) => {
      const dims = info.dims.map(() => machine.get(this.#shapes, dim++));
      const address = machine.slot(this.#context, slot, Slot.ADDRESS);
      const data = machine.view(globalThis[info.array], address, count(dims)).slice();
      return [info.name, { type: info.type, data, dims }];
    });
    return Object.fromEntries(entries);
  }

  #failure(status) {
    const machine = this.#machine;
    const value = (i) => machine.view(BigInt64Array, this.#context, Context.SLOTS)[Context.VALUES + i];
    if (status > 0) {
      const parts = MODEL.checks[status - 1];
      return new Error(parts.map((part) => (typeof part === "number" ? value(part) : part)).join(""));
    }
    if (status !== Status.OUT_OF_MEMORY) return new Error(`the run failed with status ${status}`);
    machine.call(Table.RELEASE, this.#context, MODEL.slots);
    return machine.outOfMemory("a tensor", value(0));
  }
}
