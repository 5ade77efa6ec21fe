//! A typical node for each op, to ask the devices about. `*` stands for the dtype in question.

use opdock::file::Operands;
use opdock::ops::{AttrKind, Schema};
use opdock::{DType, Registry, Result};

/// The ops that cannot take `*[4,256]` for each required input and 1 for each required attribute,
/// written as the arguments of `opdock supports`.
const SAMPLES: [(&str, &str); 30] = [
    ("reshape", "*[4,256] shape=2,512"),
    ("permute", "*[2,4,256] axes=1,0,2"),
    ("slice", "*[4,256] axis=0 start=1 stop=3"),
    ("cast", "*[4,256] dtype=f32"),
    ("repeat", "*[4,256] shape=8,256"),
    ("fill", "shape=4,256 value=1 dtype=*"),
    ("arange", "start=0 stop=256"),
    ("get_rows", "*[16,256] i32[4]"),
    ("set_rows", "*[16,256] f32[4,256] i32[4]"),
    ("mul_mat", "*[64,256] f32[4,256]"),
    ("out_prod", "*[16,256] f32[16,4]"),
    ("mul_mat_id", "*[8,64,256] f32[4,1,256] i32[4,2]"),
    ("add_id", "*[4,2,256] *[8,256] i32[4,2]"),
    ("rope", "*[4,2,256] i32[4] base=10000"),
    ("flash_attn", "f32[4,2,256] *[2,64,256] *[2,64,256]"),
    ("gated_delta_net", "*[4,2,256] *[4,2,256] *[4,2,256] f32[4,2] f32[4,2] f32[2,256,256]"),
    ("ssm_conv", "*[8,256] f32[8,4]"),
    ("im2col_back", "*[1,4,4,256] size=4,4 padding=0,0"),
    ("conv_2d", "*[8,2,1,256] f32[1,2,8,256]"),
    ("pool_2d", "*[1,2,8,256] padding=0,0"),
    ("group_norm", "*[1,2,8,256]"),
    ("rope_back", "*[4,2,256] i32[4] base=10000"),
    ("get_rows_back", "*[4,256] i32[4] rows=16"),
    ("repeat_back", "*[4,256] shape=1,256"),
    ("pool_2d_back", "*[1,2,8,256] *[1,2,8,256] padding=0,0"),
    ("flash_attn_back", "f32[8,4,64] f32[4,8,64] *[2,8,64] *[2,8,64] f32[8,4] f32[8,4]"),
    ("cross_entropy_loss", "*[4,256] i32[4]"),
    ("cross_entropy_loss_back", "f32[1] *[4,256] i32[4]"),
    ("opt_step_sgd", "f32[4,256] *[4,256] f32[1]"),
    ("opt_step_adamw", "f32[4,256] *[4,256] f32[4,256] f32[4,256] f32[1] i32[1]"),
];

/// A node of the op for each dtype. The op's definition may still rule that dtype out.
pub fn nodes(registry: &Registry, schema: &Schema) -> Result<Vec<(DType, Operands)>> {
    let own = registry.own_ops().into_iter().find(|op| op.schema().name == schema.name);
    let Some(own) = own else {
        let dtypes = if varies(schema) { DType::ALL } else { &[DType::F32] };
        return dtypes.iter().map(|&dtype| Ok((dtype, standard(schema, dtype)?))).collect();
    };
    // The first example, with another dtype for each input that has the first one's.
    let examples =
        own.examples().inspect_err(|error| crate::output::note(format_args!("warning: {error}")));
    let Some(example) = examples.unwrap_or_default().into_iter().next() else {
        return Ok(Vec::new());
    };
    let Some(first) = example.inputs.iter().flatten().next().map(|ty| ty.dtype) else {
        return Ok(vec![(DType::F32, example)]);
    };
    let with = |&dtype: &DType| {
        let mut node = example.clone();
        let alike = node.inputs.iter_mut().flatten().filter(|ty| ty.dtype == first);
        alike.for_each(|ty| ty.dtype = dtype);
        (dtype, node)
    };
    Ok(DType::ALL.iter().map(with).collect())
}

fn standard(schema: &Schema, dtype: DType) -> Result<Operands> {
    let usual = if schema.family == "images" { "*[1,2,8,256] " } else { "*[4,256] " };
    let usual = usual.repeat(schema.inputs.iter().filter(|input| !input.optional).count());
    let sample =
        SAMPLES.iter().find(|(op, _)| *op == schema.name).map_or(&*usual, |(_, sample)| sample);
    let sample = sample.replace('*', dtype.name());
    let ones = schema.attrs.iter().filter(|attr| attr.required).map(|attr| match attr.kind {
        AttrKind::Ints | AttrKind::Pair => format!("{}=1,1", attr.name),
        AttrKind::Choice(words) => format!("{}={}", attr.name, words[0]),
        _ => format!("{}=1", attr.name),
    });
    Operands::parse(schema, &Vec::from_iter(ones.chain([sample])).join(" "))
}

/// Whether the op's sample has a dtype to vary. If not, its result is f32.
fn varies(schema: &Schema) -> bool {
    SAMPLES.iter().all(|(op, sample)| *op != schema.name || sample.contains('*'))
}
