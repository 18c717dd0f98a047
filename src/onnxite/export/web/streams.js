const oneFloat = new Float32Array(1);
const itsBits = new Uint32Array(oneFloat.buffer);

function roundToEven(x) {
  const nearest = Math.round(x);
  return nearest - x === 0.5 && nearest % 2 ? nearest - 1 : nearest;
}

/** For a float32 state that is stored in 16 bits: to those bits, and back. */
const NARROW = {
  bfloat16: {
    store(x) {
      oneFloat[0] = x;
      return Number.isNaN(x) ? 0x7fc0 : roundToEven(itsBits[0] / 65536);
    },
    load(bits) {
      itsBits[0] = bits << 16;
      return oneFloat[0];
    },
  },
  float16: {
    store(x) {
      if (Number.isNaN(x)) return 0x7e00;
      oneFloat[0] = x;
      const exponent = Math.max(((itsBits[0] >>> 23) & 255) - 127, -14);
      const size = (exponent + 14) * 1024 + roundToEven(Math.abs(x) * 2 ** (10 - exponent));
      return ((itsBits[0] >>> 16) & 0x8000) | Math.min(size, 0x7c00);
    },
    load(bits) {
      const [exponent, fraction] = [(bits >> 10) & 31, bits & 1023];
      const finite = (fraction + (exponent ? 1024 : 0)) * 2 ** (Math.max(exponent, 1) - 25);
      return (bits >> 15 ? -1 : 1) * (exponent < 31 ? finite : fraction ? NaN : Infinity);
    },
  },
};

const storedDims = ({ cuts }, dims) => cuts.map((x) => x.size || Math.ceil(dims[x.axis] / x.step));

/** Calls `visit(dense, stored)` with the two positions of each element of a state. */
function eachElement(info, dims, visit) {
  if (!count(dims)) return;
  const sizes = storedDims(info, dims);
  const offsets = dims.map((n) => new Array(n).fill(0));
  info.cuts.forEach(({ axis, step }, d) => {
    const stride = count(sizes.slice(d + 1));
    for (let i = 0; i < dims[axis]; i++) offsets[axis][i] += (Math.floor(i / step) % sizes[d]) * stride;
  });
  let dense = 0;
  const walk = (axis, stored) => {
    if (axis === dims.length) visit(dense++, stored);
    else for (const offset of offsets[axis]) walk(axis + 1, stored + offset);
  };
  walk(0, 0);
}

/** The states of one stream, in the record that the code updates. */
class Keeper {
  #machine;
  #firsts = []; // where each state's dims are

  constructor(machine) {
    const first = Context.SLOTS + MODEL.states.length * Slot.WORDS;
    this.#machine = machine;
    this.words = first;
    for (const { dims } of MODEL.states) {
      this.#firsts.push(this.words);
      this.words += dims.length;
    }
    this.address = machine.context(MODEL.states.length, this.words - first);
  }

  dims(i) {
    return MODEL.states[i].dims.map((_, d) => this.#machine.get(this.address, this.#firsts[i] + d));
  }

  setDim(i, axis, size) {
    this.#machine.set(this.address, this.#firsts[i] + axis, size);
  }

  #stored(i) {
    const [info, address] = [MODEL.states[i], this.#machine.slot(this.address, i, Slot.ADDRESS)];
    return this.#machine.view(globalThis[info.storedArray], address, count(storedDims(info, this.dims(i))));
  }

  #resize(i, dims) {
    const info = MODEL.states[i];
    const bytes = count(storedDims(info, dims)) * globalThis[info.storedArray].BYTES_PER_ELEMENT;
    if (bytes > MOST_MEMORY || !this.#machine.call(Table.RESERVE, this.address, i, bytes, 0)) {
      throw this.#machine.outOfMemory(`the state '${info.name}'`, bytes);
    }
    dims.forEach((size, axis) => this.setDim(i, axis, size));
    return this.#stored(i);
  }

  /** Without `data`, zeros. */
  put(i, { data, dims }) {
    const [info, stored] = [MODEL.states[i], this.#resize(i, dims)];
    const convert = info.stored === info.type ? (x) => x : NARROW[info.stored].store;
    bytesOf(stored).fill(0);
    if (data) eachElement(info, dims, (from, to) => (stored[to] = convert(data[from])));
  }

  get(i) {
    const [info, dims, stored] = [MODEL.states[i], this.dims(i), this.#stored(i)];
    const convert = info.stored === info.type ? (x) => x : NARROW[info.stored].load;
    const data = new globalThis[info.array](count(dims));
    eachElement(info, dims, (to, from) => (data[to] = convert(stored[from])));
    return { type: info.type, data, dims };
  }

  copyFrom(other, i) {
    this.#resize(i, other.dims(i)).set(other.#stored(i));
  }

  release() {
    if (this.#machine.hasEnded) return;
    this.#machine.call(Table.RELEASE, this.address, MODEL.states.length);
    this.#machine.free(this.address);
  }
}

function firstState({ start, initial, array }, tensors) {
  const dims = start.map((n) => (typeof n === "number" ? n : tensors.get(n[0]).dims[n[1]]));
  if (initial === null) return { dims };
  const bytes = Uint8Array.from(atob(initial), (character) => character.charCodeAt(0));
  return { data: new globalThis[array](bytes.buffer), dims };
}

const forgottenKeepers = new FinalizationRegistry((keeper) => keeper.release());

class Stream {
  #machine;
  #runner;
  #keeper = null; // until the first run

  constructor(machine, runner) {
    this.#machine = machine;
    this.#runner = runner;
  }

  #hold(keeper) {
    forgottenKeepers.unregister(this);
    this.#keeper?.release();
    this.#keeper = keeper;
    if (keeper) forgottenKeepers.register(this, keeper, this);
  }

  /** Holds a new keeper if `fill` succeeds with it, so that a failure loses nothing. */
  #replace(fill) {
    const keeper = new Keeper(this.#machine);
    try {
      const result = fill(keeper);
      this.#hold(keeper);
      return result;
    } catch (error) {
      keeper.release();
      throw error;
    }
  }

  async run(feeds) {
    this.#machine.check();
    const [tensors, old] = [checkedFeeds(feeds), this.#keeper];
    if (old && tensors.size === MODEL.inputs.length) return this.#runner.run(tensors, old);
    return this.#replace((keeper) => {
      MODEL.states.forEach((info, i) => {
        if (old && !tensors.has(info.name)) keeper.copyFrom(old, i);
        else keeper.put(i, tensors.get(info.name) ?? firstState(info, tensors));
      });
      return this.#runner.run(tensors, keeper);
    });
  }

  get length() {
    this.#machine.check();
    const i = MODEL.states.findIndex(({ grows }) => grows !== null);
    return this.#keeper && i >= 0 ? this.#keeper.dims(i)[MODEL.states[i].grows] : 0;
  }

  state(name) {
    this.#machine.check();
    const i = MODEL.states.findIndex((info) => info.name === name);
    if (i < 0) throw new Error(`there is no state '${name}'`);
    if (!this.#keeper) throw new Error(`state '${name}': it has no value before the first run`);
    return this.#keeper.get(i);
  }

  truncate(length) {
    const [rows, keeper] = [this.length, this.#keeper];
    if (!Number.isInteger(length) || length < 0 || length > rows) {
      throw new Error(`the stream has ${rows} rows, and cannot be cut to ${length}`);
    }
    if (!keeper) return;
    const lost = MODEL.states.find(
      ({ forgets, grows }, i) => forgets || (grows !== null && keeper.dims(i)[grows] !== rows),
    );
    if (!lost) {
      MODEL.states.forEach(({ grows }, i) => grows !== null && keeper.setDim(i, grows, length));
    } else if (length === 0) {
      this.reset();
    } else if (length < rows) {
      throw new Error(
        `the state '${lost.name}' is not one that only grows with the stream's length, ` +
          "so it cannot be cut back: keep a copy of the stream instead",
      );
    }
  }

  reset() {
    this.#hold(null);
  }

  copy() {
    this.#machine.check();
    const [twin, old] = [new Stream(this.#machine, this.#runner), this.#keeper];
    if (old) twin.#replace((keeper) => MODEL.states.forEach((_, i) => keeper.copyFrom(old, i)));
    return twin;
  }
}
