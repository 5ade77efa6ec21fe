//! Compiles a template so that each instruction whose cost depends on its operands asks the
//! [`Meter`] first.

use std::collections::BTreeMap;
use std::sync::Arc;

use minijinja::machinery::{Instruction, Instructions, Token, Vm, WhitespaceConfig};
use minijinja::machinery::{get_compiled_template, make_string_output, tokenize};
use minijinja::{AutoEscape, Environment, Error, ErrorKind, Value};

use super::meter::{Meter, SHALLOW};
use super::python;

/// The parser and the compiler recurse once for each operator of an expression, and each `elif`.
const MAX_TAG_TOKENS: usize = 512;
const MAX_BRANCHES: usize = 256;

/// Filters that no template can spell.
const ADMIT: &str = "<admit>";
const SETTLE: &str = "<settle>";
const SLICE: &str = "<slice>";
/// A filter that is looked up at each use.
const UNCACHED: u8 = !0;
/// A variable whose value is 1.
const ONE: &str = "__one";

/// Renders `source` in `jinja`, as far as the meter allows.
pub(super) fn render(
    mut jinja: Environment,
    source: &str,
    variables: Value,
    meter: Meter,
) -> Result<String, Error> {
    let source = unfoldable(source)?;
    let meter = Arc::new(meter);
    let settling = Arc::clone(&meter);
    jinja.add_filter(SETTLE, move |value: Value| settling.settle(value));
    jinja.add_filter(ADMIT, move |operands: Value, op: &str| {
        meter.admit(op, &Vec::from_iter(operands.try_iter()?)).map(|()| operands)
    });
    jinja.add_filter(SLICE, python::slice);
    jinja.add_global(ONE, 1);

    let template = jinja.template_from_str(&source)?;
    let compiled = get_compiled_template(&template);
    let blocks = compiled.blocks.iter().map(|(&name, block)| (name, metered(block)));
    let (main, blocks) = (metered(&compiled.instructions), BTreeMap::from_iter(blocks));
    let mut text = String::new();
    let mut output = make_string_output(&mut text);
    Vm::new(&jinja).eval(&main, variables, &blocks, &mut output, AutoEscape::None)?;
    Ok(text)
}

/// The compiler works out constants such as `'x' * 99999999` by itself, where no meter runs. So each
/// `a * b` becomes `a * __one * b`.
fn unfoldable(source: &str) -> Result<String, Error> {
    let too_many = |what: String| Err(Error::new(ErrorKind::SyntaxError, what));
    let (mut text, mut copied) = (String::new(), 0);
    let (mut in_tag, mut branches, mut starts_argument) = (0, 0, false);
    for token in tokenize(source, false, Default::default(), WhitespaceConfig::default()) {
        let (token, span) = token?;
        in_tag += 1;
        match token {
            Token::BlockStart | Token::VariableStart => in_tag = 0,
            Token::Ident("elif") => branches += 1,
            Token::Mul if !starts_argument => {
                let end = span.end_offset as usize;
                text.extend([&source[copied..end], " ", ONE, " * "]);
                copied = end;
            }
            _ => {}
        }
        starts_argument = matches!(token, Token::ParenOpen | Token::Comma);
        if in_tag > MAX_TAG_TOKENS {
            return too_many(format!("a tag has more than {MAX_TAG_TOKENS} tokens"));
        }
        if branches > MAX_BRANCHES {
            return too_many(format!("it has more than {MAX_BRANCHES} of elif"));
        }
    }
    Ok(text + &source[copied..])
}

fn metered<'a>(original: &Instructions<'a>) -> Instructions<'a> {
    use Instruction::*;

    let mut result = Instructions::new(original.name(), original.source());
    let mut starts = Vec::new();
    for (index, instruction) in (0..).map_while(|index| Some((index, original.get(index)?))) {
        starts.push(result.len() as u32);
        let line = original.get_line(index).unwrap_or(0) as u16;
        for step in steps(instruction) {
            result.add_with_line(step, line);
        }
    }
    starts.push(result.len() as u32);
    for index in 0..result.len() as u32 {
        if let Some(
            Iterate(target)
            | Jump(target)
            | JumpIfFalse(target)
            | JumpIfFalseOrPop(target)
            | JumpIfTrueOrPop(target)
            | BuildMacro(_, target, _),
        ) = result.get_mut(index)
        {
            *target = starts[*target as usize];
        }
    }
    result
}

/// The instruction, between those that meter it.
fn steps<'a>(instruction: &Instruction<'a>) -> Vec<Instruction<'a>> {
    use Instruction::*;

    // The op's name, and its number of operands unless that is on the stack.
    let (op, count) = match *instruction {
        EmitRaw(text) => {
            let load = LoadConst(Value::from_safe_string(text.to_owned()));
            return [vec![load], steps(&Emit)].concat();
        }
        SetAttr(_) => {
            return vec![Swap, ApplyFilter(SETTLE, Some(1), UNCACHED), Swap, instruction.clone()];
        }
        Emit | UnpackList(_) => ("", Some(1)),
        PushLoop(_) => ("for", Some(1)),
        GetItem => ("[]", Some(2)),
        Mul => ("*", Some(2)),
        Add | StringConcat | In | Eq | Ne | Gt | Gte | Lt | Lte | CompareAndPreserve(_) => {
            ("", Some(2))
        }
        Slice => ("", Some(4)),
        BuildMap(pairs) | BuildKwargs(pairs) => ("", Some(2 * pairs)),
        MergeKwargs(count) | UnpackLists(count) => ("", Some(count)),
        BuildList(count) => ("", count),
        PerformTest("string", count, _) => ("is string", count.map(usize::from)),
        ApplyFilter(name, count, _) | PerformTest(name, count, _) | CallMethod(name, count) => {
            (name, count.map(usize::from))
        }
        CallFunction(_, count) | CallObject(count) => ("", count.map(usize::from)),
        _ => return vec![instruction.clone()],
    };
    let mut steps = vec![
        BuildList(count),
        LoadConst(op.into()),
        ApplyFilter(ADMIT, Some(2), UNCACHED),
        UnpackLists(1),
    ];
    steps.extend(count.map(|_| DiscardTop));
    steps.push(match instruction {
        Slice => ApplyFilter(SLICE, Some(4), UNCACHED),
        _ => instruction.clone(),
    });
    // A group is not lazy, and has attributes that a plain list would lack.
    let may_be_lazy = matches!(instruction, Add | Mul | Slice | ApplyFilter(..) | CallMethod(..));
    if may_be_lazy && op != "groupby" && !SHALLOW.contains(&op) {
        steps.push(ApplyFilter(SETTLE, Some(1), UNCACHED));
    }
    steps
}
