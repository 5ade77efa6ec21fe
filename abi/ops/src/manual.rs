//! Renders docs/ops.md from the declarations.

use crate::{AttrSchema, DType, SCHEMAS, Schema};

/// The reference page for every op and dtype, in Markdown.
#[doc(hidden)]
pub fn manual() -> String {
    let mut page = include_str!("manual.md").to_owned();
    page += "\n## Dtypes\n\n| dtype | code | values in a block | bytes in a block |\n|---|---|---|---|\n";
    for dtype in DType::ALL {
        let (code, len, bytes) = (dtype.code(), dtype.block_len(), dtype.block_bytes());
        page += &format!("| `{dtype}` | {code} | {len} | {bytes} |\n");
    }
    for family in SCHEMAS.chunk_by(|a, b| a.family == b.family) {
        let (initial, rest) = family[0].family.split_at(1);
        page += &format!("\n## {}{rest}\n\n", initial.to_uppercase());
        page += "| op | inputs | attributes | meaning |\n|---|---|---|---|\n";
        page.extend(family.iter().map(row));
    }
    page
}

fn row(op: &Schema) -> String {
    let inputs: Vec<_> = (op.inputs.iter())
        .map(|input| format!("`{}{}`", input.name, if input.optional { "?" } else { "" }))
        .collect();
    let attrs: Vec<_> = op.attrs.iter().map(attribute).collect();
    format!("| `{}` | {} | {} | {} |\n", op.name, inputs.join(", "), attrs.join(", "), op.meaning)
}

fn attribute(attr: &AttrSchema) -> String {
    let name = attr.name;
    match ((attr.default)(), attr.kind) {
        // An f32 that has been widened would show digits that no one wrote.
        (Some(crate::Attr::Float(default)), _) => format!("`{name}: {}`", default as f32),
        (Some(default), _) => format!("`{name}: {default}`"),
        (None, kind @ crate::AttrKind::Choice(_)) => format!("`{name}` ({kind})"),
        (None, _) => format!("`{name}{}`", if attr.required { "" } else { "?" }),
    }
}
