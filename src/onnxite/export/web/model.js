const described = (infos) => infos.map(({ name, type, dims }) => ({ name, type, dims: [...dims] }));
// Workers would keep a model's memory alive for ever.
const forgottenMachines = new FinalizationRegistry((machine) => machine.end("the model is gone"));

class Model {
  #machine;
  #runner;
  inputs = described(MODEL.inputs);
  outputs = described(MODEL.outputs);
  states = described(MODEL.states);

  constructor(machine, weights, relaxed) {
    this.#machine = machine;
    this.#runner = new Runner(machine, weights);
    this.threads = machine.threads;
    this.relaxed = relaxed;
    forgottenMachines.register(this.#runner, machine); // its streams hold the runner too
  }

  async run(feeds) {
    this.#machine.check();
    if (MODEL.states.length) throw new Error("this model has states: run it through model.stream()");
    return this.#runner.run(checkedFeeds(feeds));
  }

  stream() {
    this.#machine.check();
    if (!MODEL.states.length) throw new Error("this model has no states: export it with --state");
    return new Stream(this.#machine, this.#runner);
  }

  release() {
    this.#machine.end("the model has been released");
  }
}

function checkRange(name, value, least, most) {
  if (!Number.isInteger(value) || value < least || value > most) {
    throw new Error(`${name} must be an integer from ${least} to ${most}, got ${value}`);
  }
}

export async function load(options = {}) {
  const { threads, maxMemory = MOST_MEMORY, relaxed: mayRelax = true, ...others } = options;
  const { onProgress, locate, ...unknown } = others;
  if (Object.keys(unknown).length) throw new Error(`unknown options: ${Object.keys(unknown)}`);
  const wanted = threads ?? (await defaultThreads());
  checkRange("threads", wanted, 1, MOST_THREADS);
  checkRange("maxMemory", maxMemory, LEAST_MEMORY, 2 ** 32);
  const find = async ({ file }) => (await locate?.(file)) ?? new URL(file, import.meta.url);
  const relaxed = Boolean(mayRelax) && hasRelaxedSimd();
  const code = relaxed ? MODEL.relaxed : MODEL.plain;

  const machine = new Machine(Math.min(maxMemory, MOST_MEMORY));
  try {
    const size = MODEL.weights.size + MODEL.weights.stamp.length;
    const weights = machine.allocate(size, "the block of weights");
    const place = machine.view(Uint8Array, weights, size);
    const start = async () =>
      machine.start(await compileCode(await find(code), code.seal), canUseThreads() ? wanted : 1);
    const fill = async () => readWeights(await find(MODEL.weights), place, onProgress);
    // Both are awaited, so that no worker starts after a failure has ended the others.
    const failure = (await Promise.allSettled([start(), fill()])).find((x) => x.status === "rejected");
    if (failure) throw failure.reason;
    return new Model(machine, weights, relaxed);
  } catch (error) {
    machine.end("the model did not load");
    throw error;
  }
}
