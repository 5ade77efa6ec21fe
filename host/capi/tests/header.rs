//! `opdock.h` against the exports: its declarations are translated from this crate's sources, so a
//! change on either side alone fails. `.ci/capi` runs the C programs.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

const HEADER: &str = include_str!("../include/opdock.h");

fn path(relative: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), relative].iter().collect()
}

/// The crate on one line, without comments and trailing commas.
fn sources() -> String {
    let files = path("src").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let text: String = files.map(|file| std::fs::read_to_string(file).unwrap()).collect();
    let lines = text.lines().map(str::trim).filter(|line| !line.starts_with("//"));
    let code = Vec::from_iter(lines).join(" ");
    code.replace("( ", "(").replace("< ", "<").replace(", )", ")").replace(", >", ">")
}

/// What stands between each `start` and the next `end`.
fn between<'a>(text: &'a str, start: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(start).skip(1).filter_map(move |rest| Some(rest.split_once(end)?.0))
}

fn c_type(rust: &str) -> String {
    if let Some(target) = rust.strip_prefix("*const ") {
        let target = c_type(target);
        return if target.ends_with('*') { target + "const*" } else { format!("const {target}*") };
    }
    if let Some(target) = rust.strip_prefix("*mut ") {
        return c_type(target) + "*";
    }
    for (wrapper, before, after) in
        [("Const", "const ", "*"), ("Mut", "", "*"), ("New", "", "**"), ("Out", "", "*")]
    {
        if let Some(inner) = rust.strip_prefix(wrapper).filter(|_| rust != "Output") {
            return format!("{before}{}{after}", c_type(inner.trim_matches(['<', '>'])));
        }
    }
    let name = match rust {
        "c_void" => "void",
        "c_char" => "char",
        "bool" => "bool",
        "f64" => "double",
        "i64" => "int64_t",
        "u32" => "uint32_t",
        "u64" => "uint64_t",
        "usize" => "size_t",
        "Text" => "const char*",
        "User" => "void*",
        "ValueId" => "opdock_value",
        _ => return format!("opdock_{}", rust.replace("Fn", "_fn").to_lowercase()),
    };
    name.to_owned()
}

/// Each `name: Type` of a list.
fn c_variables(list: &str) -> Vec<String> {
    let pairs = list.split(',').filter_map(|variable| variable.trim().split_once(": "));
    pairs.map(|(name, ty)| format!("{} {name}", c_type(ty))).collect()
}

/// `signature` is all that follows the opening parenthesis.
fn c_function(name: &str, signature: &str) -> String {
    let (parameters, result) = signature.split_once(')').unwrap();
    let result = c_type(result.strip_prefix(" -> ").unwrap_or("c_void"));
    let parameters =
        if parameters.is_empty() { "void" } else { &c_variables(parameters).join(",") };
    format!("{result} {name}({parameters});")
}

fn rust_declarations() -> BTreeSet<String> {
    let (sources, mut c) = (sources(), Vec::new());
    for export in between(&sources, "extern \"C\" fn opdock_", " {") {
        let (name, signature) = export.split_once('(').unwrap();
        c.push(c_function(&format!("opdock_{name}"), signature));
    }
    for handle in between(&sources, " handle!(", "));") {
        let [_, name, free] = Vec::from_iter(handle.split(", "))[..] else { panic!("{handle}") };
        let (name, (free, argument)) = (name.trim_matches('"'), free.split_once('(').unwrap());
        c.push(format!("typedef struct {name} {name};"));
        c.push(format!("void {free}({name} *{argument});"));
    }
    c.push("typedef struct opdock_info opdock_info;".to_owned());
    for alias in between(&sources, " type ", ">;") {
        if let Some((name, signature)) = alias.split_once(" = Option<unsafe extern \"C\" fn(") {
            c.push(format!("typedef {}", c_function(&format!("(*{})", c_type(name)), signature)));
        }
    }
    for item in between(&sources, "#[repr(C)] struct ", "}") {
        let (name, fields) = item.split_once(" { ").unwrap();
        let (name, fields) = (c_type(name), c_variables(fields).join(";"));
        c.push(format!("typedef struct {name} {{ {fields}; }} {name};"));
    }
    for name in ["Status", "Stage", "Channel", "Dtype", "ValueId"] {
        let (start, block) = (format!("struct {name}("), format!("impl {name} {{"));
        let inner = between(&sources, &start, ")").next().unwrap().trim_start_matches("pub ");
        c.push(format!("typedef {} {};", c_type(inner), c_type(name)));
        for code in between(&sources, &block, "}").flat_map(|body| between(body, "const ", ");")) {
            let (code, value) = code.split_once(": Self = Self(").unwrap();
            let prefix = match (name, code) {
                (_, "OK" | "NONE") => String::new(),
                ("Status", _) => "ERROR_".to_owned(),
                _ => name.to_uppercase() + "_",
            };
            c.push(format!("#define OPDOCK_{prefix}{code} {value}u"));
        }
    }
    for dtype in opdock::DType::ALL {
        c.push(format!("#define OPDOCK_{} {}u", dtype.name().to_uppercase(), dtype.code()));
    }
    c.iter().map(|declaration| declaration.split_whitespace().collect()).collect()
}

/// Every declaration and constant.
fn c_declarations(header: &str) -> BTreeSet<String> {
    let code: String =
        header.split("/*").map(|part| part.split_once("*/").map_or(part, |x| x.1)).collect();
    let body = between(&code, "extern \"C\" {\n#endif", "#ifdef __cplusplus").next().unwrap();
    let (mut found, mut open) = (BTreeSet::new(), String::new());
    for line in body.lines() {
        open.extend(line.split_whitespace());
        let is_closed = open.matches('{').count() == open.matches('}').count();
        if open.starts_with('#') || (open.ends_with(';') && is_closed) {
            found.insert(std::mem::take(&mut open));
        }
    }
    found
}

#[test]
fn the_header_declares_what_rust_exports_and_nothing_else() {
    let (rust, c) = (rust_declarations(), c_declarations(HEADER));
    let [lacks, adds] = [rust.difference(&c), c.difference(&rust)].map(Vec::from_iter);
    assert!(rust == c, "the header lacks {lacks:#?}\nand has {adds:#?}");
}

#[test]
fn every_frozen_declaration_stands() {
    let frozen = std::fs::read_to_string(path("../../tests/frozen/1.0/opdock.h")).unwrap();
    let (then, now) = (c_declarations(&frozen), rust_declarations());
    let lost = Vec::from_iter(then.difference(&now));
    assert!(then.len() > 50 && lost.is_empty(), "changed or gone: {lost:#?}");
}

#[test]
fn both_headers_compile_together_as_c_and_cpp() {
    for [compiler, standard, language] in
        [["cc", "-std=c99", "-xc"], ["c++", "-std=c++11", "-xc++"], ["c++", "-std=c++20", "-xc++"]]
    {
        let mut command = Command::new(compiler);
        command.args([standard, language, "-pedantic", "-Wall", "-Wextra", "-Werror"]);
        command.arg("-I").arg(path("include")).arg("-I").arg(path("../../abi/ffi/include"));
        let mut child = command.args(["-fsyntax-only", "-"]).stdin(Stdio::piped()).spawn().unwrap();
        let source = b"#include <opdock.h>\n#include <opdock_plugin.h>\n";
        child.stdin.take().unwrap().write_all(source).unwrap();
        assert!(child.wait().unwrap().success(), "{standard}");
    }
}
