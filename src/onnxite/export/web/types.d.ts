/** Dense and row-major, as onnxruntime-web's tensors are. */
export interface Tensor<Data = ArrayBufferView> {
  type: string;
  data: Data;
  dims: number[];
}

export interface Feed<Data> {
  readonly type?: string;
  readonly data: Data;
  readonly dims: readonly number[];
}

export interface TensorInfo {
  name: string;
  type: string;
  /** A string names a size that may vary. */
  dims: (number | string)[];
}

/** A URL, a path in Node, a response, or the file's bytes. */
export type Source = string | URL | Response | ArrayBuffer | ArrayBufferView;

export interface Options {
  /** By default the cores, up to 4. A page that is not cross-origin isolated gets 1. */
  threads?: number;
  /** Bytes for the weights, the states and a run together. By default 4 GiB. */
  maxMemory?: number;
  /** `false` declines relaxed SIMD, whose rounding depends on the CPU. */
  relaxed?: boolean;
  /** Hears of the bytes of the weights as they arrive. */
  onProgress?: (progress: { loaded: number; total: number }) => void;
  /** Where a file of this name is, if it is not beside the module. */
  locate?: (file: string) => Source | Promise<Source> | undefined;
}

export interface Stream {
  /** A state among the feeds replaces the stream's own. */
  run(feeds: Inputs & Partial<States>): Promise<Outputs>;
  /** The rows of the states that grow. */
  readonly length: number;
  /** A copy of its value. */
  state<Name extends keyof States>(name: Name): Tensor<States[Name]["data"]>;
  truncate(length: number): void;
  /** Back to before the first run. This frees the states' memory. */
  reset(): void;
  copy(): Stream;
}

export interface Model {
  readonly inputs: TensorInfo[];
  readonly outputs: TensorInfo[];
  readonly states: TensorInfo[];
  readonly threads: number;
  /** Whether its code uses relaxed SIMD. */
  readonly relaxed: boolean;
  /** For a model without states. It computes on the calling thread too. */
  run(feeds: Inputs): Promise<Outputs>;
  /** For a model with states. */
  stream(): Stream;
  /** End its workers, and let its memory go. */
  release(): void;
}

export function load(options?: Options): Promise<Model>;
