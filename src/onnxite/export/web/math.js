// C's math library, for float64 and for the rare float32 functions that are not vector code.

function erf(x) {
  if (!(Math.abs(x) < 6)) return Math.sign(x);
  // 2/sqrt(pi) exp(-x^2) times the sum of x (2x^2)^n / (2n+1)!!, whose terms never cancel.
  let sum = x;
  for (let n = 1, term = x; Math.abs(term) > Math.abs(sum) * 2 ** -56; n++) {
    term *= (2 * x * x) / (2 * n + 1);
    sum += term;
  }
  return Math.max(-1, Math.min(1, (2 / Math.sqrt(Math.PI)) * Math.exp(-x * x) * sum));
}

const UNLIKE_MATH = {
  erf,
  fmod: (a, b) => a % b,
  pow: (a, b) => (a === 1 || (a === -1 && Math.abs(b) === Infinity) ? 1 : a ** b),
};

/** By C's name. The engine rounds the result of a float32 function. */
function mathFunction(name) {
  return UNLIKE_MATH[name] ?? Math[name] ?? mathFunction(name.slice(0, -1));
}
