//! The function inside a feed-forward, by the names that config.json gives it.

use opdock::{Graph, Value};

use super::Keys;
use crate::error::Result;

/// A function, alone and as the gate of a GLU.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Activation {
    pub(crate) name: &'static str,
    pub(crate) plain: fn(&mut Graph, Value) -> opdock::Result<Value>,
    pub(crate) gated: fn(&mut Graph, Value, Value) -> opdock::Result<Value>,
}

impl Activation {
    pub(crate) const SILU: Self = Self { name: "silu", plain: Graph::silu, gated: Graph::swiglu };
    pub(crate) const GELU: Self =
        Self { name: "gelu_new", plain: Graph::gelu, gated: Graph::geglu };
    const RELU: Self = Self { name: "relu", plain: Graph::relu, gated: Graph::reglu };
    const EXACT_GELU: Self = Self {
        name: "gelu",
        plain: Graph::gelu_erf,
        gated: |graph, gate, up| graph.gelu_erf(gate).and_then(|gate| graph.mul(gate, up)),
    };

    /// The one that the settings name, if they name one.
    pub(super) fn read(keys: &Keys) -> Result<Option<Self>> {
        let names = ["hidden_activation", "hidden_act", "activation_function"];
        let known = |name: String| match name.as_str() {
            "silu" | "swish" => Ok(Self::SILU),
            "gelu_new" | "gelu_pytorch_tanh" | "gelu_fast" => Ok(Self::GELU),
            "gelu" => Ok(Self::EXACT_GELU),
            "relu" => Ok(Self::RELU),
            _ => Err(keys.settings.error(format!("the activation {name:?} is not supported"))),
        };
        keys.get("", &names)?.map(known).transpose()
    }
}
