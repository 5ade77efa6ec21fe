//! ggml's ops, each bound by its function's name: their numbers differ between releases. One that a
//! release lacks is a refusal.
//!
//! These functions abort at operands that they do not like. Kernels give them only what `operands`
//! makes, in the shapes that the host has validated.

use std::ffi::c_int;

use opdock_sdk::Refusal;

use super::Builder;
use crate::library::api::RawContext;
use crate::library::{Libraries, RawTensor as T};

/// `GGML_PREC_F32`
const PRECISION_F32: c_int = 10;

macro_rules! constructors {
    (
        ops { $($op:ident($($name:ident: $type:ty),*);)* }
        modifiers { $($modifier:ident($argument:ty) $(-> $result:ty)?;)* }
    ) => {
        /// A field `x` is `ggml_x`.
        pub struct Constructors {
            $($op: Option<unsafe extern "C" fn(RawContext, $($type),*) -> T>,)*
            $($modifier: Option<unsafe extern "C" fn(T, $argument) $(-> $result)?>,)*
        }

        impl Constructors {
            pub fn bind(libraries: &Libraries) -> Self {
                // SAFETY: each field has its function's signature.
                unsafe {
                    Self {
                        $($op: libraries.function(concat!("ggml_", stringify!($op))),)*
                        $($modifier: libraries.function(concat!("ggml_", stringify!($modifier))),)*
                    }
                }
            }
        }

        #[allow(clippy::too_many_arguments)]
        impl Builder<'_> {$(
            pub fn $op(&mut self, $($name: $type),*) -> Result<T, Refusal> {
                let missing = Refusal::because(concat!("this ggml has no ggml_", stringify!($op)));
                let construct = self.adapter.ggml.constructors.$op.ok_or(missing)?;
                // SAFETY: the context and the tensors are alive, and this only describes an op.
                Ok(self.add_op(unsafe { construct(self.context.claim(), $($name),*) }))
            }
        )*}
    };
}

constructors! {
    ops {
        abs(x: T);
        sgn(x: T);
        neg(x: T);
        step(x: T);
        relu(x: T);
        elu(x: T);
        tanh(x: T);
        sigmoid(x: T);
        silu(x: T);
        softplus(x: T);
        exp(x: T);
        log(x: T);
        sqr(x: T);
        sqrt(x: T);
        sin(x: T);
        cos(x: T);
        floor(x: T);
        ceil(x: T);
        round(x: T);
        trunc(x: T);
        gelu_erf(x: T);
        hardsigmoid(x: T);
        hardswish(x: T);
        leaky_relu(x: T, slope: f32, in_place: bool);
        clamp(x: T, min: f32, max: f32);
        scale_bias(x: T, scale: f32, bias: f32);

        add(a: T, b: T);
        sub(a: T, b: T);
        mul(a: T, b: T);
        div(a: T, b: T);
        swiglu_split(gate: T, up: T);
        geglu_split(gate: T, up: T);
        reglu_split(gate: T, up: T);
        silu_back(grad: T, x: T);

        cpy(from: T, to: T);
        cont(x: T);
        repeat(x: T, like: T);
        pad(x: T, columns: c_int, rows: c_int, planes: c_int, batches: c_int);
        arange(start: f32, stop: f32, step: f32);
        get_rows(table: T, ids: T);
        set_rows(to: T, from: T, ids: T);

        sum_rows(x: T);
        cumsum(x: T);
        argmax(x: T);
        argsort(x: T, descending: c_int);
        norm(x: T, eps: f32);
        rms_norm(x: T, eps: f32);
        l2_norm(x: T, eps: f32);
        soft_max_ext(x: T, mask: Option<T>, scale: f32, max_bias: f32);

        mul_mat(w: T, x: T);
        mul_mat_id(w: T, x: T, ids: T);
        rope_ext(x: T, positions: T, factors: Option<T>, dims: c_int, mode: c_int, context: c_int,
            base: f32, freq_scale: f32, ramp: f32, gain: f32, fast: f32, slow: f32);
        rope_ext_back(x: T, positions: T, factors: Option<T>, dims: c_int, mode: c_int, context: c_int,
            base: f32, freq_scale: f32, ramp: f32, gain: f32, fast: f32, slow: f32);
        flash_attn_ext(q: T, k: T, v: T, mask: Option<T>, scale: f32, max_bias: f32, softcap: f32);
        ssm_conv(x: T, w: T);
        // Versions without the last parameter ignore it, as every 64-bit C convention lets them.
        gated_delta_net(q: T, k: T, v: T, g: T, beta: T, state: T, snapshots: i64);

        im2col(like: T, x: T, stride_x: c_int, stride_y: c_int, padding_x: c_int, padding_y: c_int,
            dilation_x: c_int, dilation_y: c_int, is_2d: bool, dtype: u32);
        pool_2d(x: T, averages: c_int, width: c_int, height: c_int, stride_x: c_int, stride_y: c_int,
            padding_x: f32, padding_y: f32);
        interpolate(x: T, width: i64, height: i64, channels: i64, batches: i64, mode: u32);

        rms_norm_back(grad: T, x: T, eps: f32);
        soft_max_ext_back(grad: T, y: T, scale: f32, max_bias: f32);
        get_rows_back(grad: T, ids: T, like: T);
        repeat_back(grad: T, like: T);
    }
    modifiers {
        soft_max_add_sinks(Option<T>);
        flash_attn_ext_add_sinks(Option<T>);
        mul_mat_set_prec(c_int);
        flash_attn_ext_set_prec(c_int);
        prec_set_acc(c_int) -> bool;
    }
}

/// The ops that can be changed after they are made.
#[derive(Clone, Copy)]
pub enum Made {
    SoftMax(T),
    MulMat(T),
    MulMatId(T),
    FlashAttn(T),
}

impl Builder<'_> {
    /// Gives the op one more score for each head, or takes those away again.
    pub fn set_sinks(&mut self, made: Made, sinks: Option<T>) -> Result<(), Refusal> {
        let all = &self.adapter.ggml.constructors;
        let (op, set) = match made {
            Made::SoftMax(op) => (op, all.soft_max_add_sinks),
            Made::FlashAttn(op) => (op, all.flash_attn_ext_add_sinks),
            Made::MulMat(op) | Made::MulMatId(op) => (op, None),
        };
        let set = set.ok_or(Refusal::because("this ggml has no sinks"))?;
        // SAFETY: the tensors are alive, and no graph holds them yet.
        unsafe { set(op, sinks) };
        Ok(())
    }

    /// Asks for sums with f32's range, where a GPU would use f16. Before 1.0, ggml has a function
    /// for each op, and none for `mul_mat_id`.
    pub fn accumulate_in_f32(&mut self, made: Made) {
        let all = &self.adapter.ggml.constructors;
        let (op, older) = match made {
            Made::MulMat(op) => (op, all.mul_mat_set_prec),
            Made::FlashAttn(op) => (op, all.flash_attn_ext_set_prec),
            Made::MulMatId(op) | Made::SoftMax(op) => (op, None),
        };
        // SAFETY: the tensor is alive, and no graph holds it yet.
        unsafe {
            match (all.prec_set_acc, older) {
                (Some(set), _) => _ = set(op, PRECISION_F32),
                (None, Some(set)) => set(op, PRECISION_F32),
                (None, None) => {}
            }
        }
    }
}
