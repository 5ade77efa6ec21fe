//! The formula of each binary op.

use opdock_sdk::Binary;

use super::Function;
use crate::simd::{Element, Floats, LANES, Simd, functions, math};

impl Function<2> for Binary {
    #[inline(always)]
    fn apply_vectors<S: Simd, E: Element>(
        self,
        s: S,
        inputs: [&[[E; LANES]]; 2],
        out: &mut [[E; LANES]],
    ) -> bool {
        s.vectorize(
            #[inline(always)]
            || apply(s, self, inputs, out),
        )
    }
}

#[inline(always)]
fn apply<S: Simd, E: Element>(
    s: S,
    f: Binary,
    [first, second]: [&[[E; LANES]]; 2],
    out: &mut [[E; LANES]],
) -> bool {
    macro_rules! map {
        (|$a:ident, $b:ident| $formula:expr) => {
            for (out, (a, b)) in out.iter_mut().zip(first.iter().zip(second)) {
                let ($a, $b) = (E::load(s, a), E::load(s, b));
                *out = E::narrow(s, $formula);
            }
        };
    }
    match f {
        Binary::Add => map!(|a, b| a + b),
        Binary::Sub => map!(|a, b| a - b),
        Binary::Mul => map!(|a, b| a * b),
        Binary::Div => map!(|a, b| a / b),
        Binary::Maximum => map!(|a, b| a.if_equal(a, a.max(b), a)),
        Binary::Swiglu => map!(|gate, up| math::silu(s, gate) * up),
        Binary::Geglu => map!(|gate, up| functions::gelu(s, gate) * up),
        Binary::Reglu => map!(|gate, up| s.zero().max(gate) * up),
        Binary::SiluBack => map!(|grad, x| {
            let (sigmoid, complement) = functions::sigmoids(s, x);
            grad * (sigmoid * x.mul_add(complement, s.splat(1.0)))
        }),
        _ => return false,
    }
    true
}
