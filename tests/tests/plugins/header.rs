//! `opdock_plugin.h` against the Rust tables. Declarations are translated from `opdock-abi`'s
//! sources, and layouts come from the compiled types, so a change on either side alone fails.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;

use abi_stable::StableAbi;
use abi_stable::type_layout::{ReprAttr, TypeLayout};
use opdock::DType;
use opdock_abi::{Tables, ext};
use opdock_tests::repository_path;

const C: [&str; 3] = ["cc", "-std=c99", "-xc"];

fn header() -> String {
    std::fs::read_to_string(repository_path("abi/ffi/include/opdock_plugin.h")).unwrap()
}

/// Builds `main` after the header, with every warning an error, and runs it.
fn build_and_run([compiler, standard, language]: [&str; 3], main: &str) {
    let folder = tempfile::tempdir().unwrap();
    let (source, program) = (folder.path().join("main"), folder.path().join("program"));
    let includes = "#include <opdock_plugin.h>\n#include <assert.h>";
    std::fs::write(&source, format!("{includes}\nint main(void) {{\n{main}\n}}\n")).unwrap();
    let mut build = Command::new(compiler);
    build.args([standard, language, "-pedantic", "-Wall", "-Wextra", "-Wshadow", "-Werror", "-I"]);
    build.arg(repository_path("abi/ffi/include")).arg(source).arg("-o").arg(&program);
    for mut command in [build, Command::new(program)] {
        let output = command.output().unwrap();
        assert!(output.status.success(), "{standard}: {}", String::from_utf8_lossy(&output.stderr));
    }
}

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

/// All of `opdock-abi`, on one line, without comments, attributes and trailing commas.
fn rust_sources() -> String {
    let files = files_in(&repository_path("abi/ffi/src"));
    let text: String = files.iter().map(|file| std::fs::read_to_string(file).unwrap()).collect();
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    let code = lines.filter(|line| !line.starts_with("//") && !line.starts_with("#["));
    let code = Vec::from_iter(code).join(" ");
    code.replace("( ", "(").replace("< ", "<").replace(", )", ")").replace(", >", ">")
}

/// What stands between each `start` and the next `end`.
fn between<'a>(text: &'a str, start: &'a str, end: &'a str) -> impl Iterator<Item = &'a str> {
    text.split(start).skip(1).filter_map(move |rest| Some(rest.split_once(end)?.0))
}

/// `DeviceKind` as `DEVICE_KIND`, and `DType` as `DTYPE`.
fn shouted(name: &str) -> String {
    let pairs = format!(" {name}").into_bytes();
    let letters = pairs.windows(2).flat_map(|pair| {
        let starts_word = pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase();
        starts_word.then_some('_').into_iter().chain([pair[1].to_ascii_uppercase() as char])
    });
    letters.collect()
}

fn without_spaces(text: &str) -> String {
    text.split_whitespace().collect()
}

/// Translates Rust to C, and gathers the declarations that C needs for it.
struct Translator<'a> {
    sources: &'a str,
    declarations: BTreeSet<String>,
}

impl Translator<'_> {
    fn ty(&mut self, rust: &str) -> String {
        if let Some(target) = rust.strip_prefix("*const ") {
            return format!("const {}*", self.ty(target));
        }
        if let Some(target) = rust.strip_prefix("*mut ") {
            return format!("{}*", self.ty(target));
        }
        if let Some((generic, element)) = rust.strip_suffix('>').and_then(|ty| ty.split_once('<')) {
            let name = format!("{}{}{generic}", element[..1].to_uppercase(), &element[1..]);
            self.instance(&name, generic, element);
            return format!("Opdock{name}");
        }
        match rust {
            "c_void" => "void".to_owned(),
            "char" => "char".to_owned(),
            "f64" => "double".to_owned(),
            "i64" => "int64_t".to_owned(),
            "u8" | "u32" | "u64" => format!("uint{}_t", &rust[1..]),
            _ => format!("Opdock{rust}"),
        }
    }

    /// A field, a parameter or a function. `name` is `(*name)` for a pointer to a function.
    fn declarator(&mut self, name: &str, rust: &str) -> String {
        if let Some((_, signature)) = rust.split_once("extern \"C\" fn(") {
            let (parameters, result) = signature.split_once(')').unwrap();
            let result = result.trim_end_matches('>').strip_prefix(" -> ").unwrap_or("c_void");
            let parameters = parameters.split(", ").map(|parameter| {
                let (name, ty) = parameter.split_once(": ").unwrap();
                self.declarator(name, ty)
            });
            let parameters = Vec::from_iter(parameters).join(",");
            return format!("{} (*{name})({parameters})", self.ty(result));
        }
        match rust.strip_prefix('[').and_then(|array| array.split_once("; ")) {
            Some((element, len)) => format!("{} {name}[{len}", self.ty(element)),
            None => format!("{} {name}", self.ty(rust)),
        }
    }

    fn structure(&mut self, name: &str, body: &str) {
        let fields = body.split(" pub ").skip(1).map(|field| {
            let (name, ty) = field.trim_end_matches([',', ' ']).split_once(": ").unwrap();
            self.declarator(name, ty) + ";"
        });
        let fields: String = fields.collect();
        self.add(&format!("typedef struct Opdock{name} {{ {fields} }} Opdock{name};"));
    }

    fn instance(&mut self, name: &str, generic: &str, element: &str) {
        let start = format!("pub struct {generic}<T> {{");
        let body = between(self.sources, &start, "}").next().unwrap();
        self.structure(name, &body.replace("*const T", &format!("*const {element}")));
    }

    fn code(&mut self, name: &str, value: u32) {
        self.add(&format!("#define OPDOCK_{name} {value}u"));
    }

    fn add(&mut self, declaration: &str) {
        self.declarations.insert(without_spaces(declaration));
    }
}

fn number(text: &str) -> Option<u32> {
    let digits = text.replace('_', "");
    let hex = digits.strip_prefix("0x").map(|hex| u32::from_str_radix(hex, 16));
    hex.unwrap_or_else(|| digits.parse()).ok()
}

/// The name and the fields of each struct that C has a struct for. `Tables` only roots a check.
fn rust_structs(sources: &str) -> impl Iterator<Item = (&str, &str)> {
    let structs = between(sources, "pub struct ", "}").filter_map(|item| item.split_once(" {"));
    structs.filter(|(name, _)| name.chars().all(char::is_alphanumeric) && *name != "Tables")
}

pub fn rust_declarations() -> BTreeSet<String> {
    let sources = &rust_sources();
    let mut c = Translator { sources, declarations: BTreeSet::new() };
    rust_structs(sources).for_each(|(name, body)| c.structure(name, body));
    assert!(sources.contains("pub type Str = Slice<u8>;"));
    c.instance("Str", "Slice", "char");

    let newtypes = between(sources, "pub struct ", ";").filter_map(|item| {
        item.strip_suffix("(pub u64)").filter(|name| name.chars().all(char::is_alphanumeric))
    });
    let handles = between(sources, "} handles! {", "}").flat_map(|list| list.split(';'));
    for name in newtypes.chain(handles).filter(|name| !name.trim().is_empty()) {
        c.add(&format!("typedef uint64_t Opdock{name};"));
    }
    for codes in between(sources, "codes! { ", "}") {
        let (name, values) = codes.split_once(" { ").unwrap();
        c.add(&format!("typedef uint32_t Opdock{name};"));
        for (code, value) in values.split(',').filter_map(|code| code.trim().split_once(" = ")) {
            c.code(&format!("{}_{code}", shouted(name)), number(value).unwrap());
        }
    }
    for dtype in DType::ALL {
        c.code(&format!("DTYPE_{}", dtype.name().to_uppercase()), dtype.code());
    }
    c.code("ABI_VERSION", opdock_abi::ABI_VERSION);
    c.code("BUFFER_NONE", opdock_abi::Buffer::NONE.0 as u32);
    c.code("MAX_RANK", opdock::ops::MAX_RANK as u32);
    for name in between(sources, "const NAME: &'static str = \"", "\"") {
        c.add(&format!("#define OPDOCK_EXTENSION_{} \"{name}\"", name.to_uppercase()));
    }
    let entry = between(sources, "pub type Entry = ", ";").next().unwrap();
    let symbol = opdock_abi::ENTRY_SYMBOL.to_str().unwrap();
    let entry = c.declarator("", entry).replace("(*)", symbol);
    c.add(&format!("OPDOCK_PLUGIN_EXPORT {entry};"));
    c.declarations
}

/// The header's typedefs, constants and entry point.
pub fn c_declarations(header: &str) -> BTreeSet<String> {
    let code: String =
        header.split("/*").map(|part| part.split_once("*/").map_or(part, |x| x.1)).collect();
    let (mut found, mut open) = (BTreeSet::new(), String::new());
    for line in code.lines() {
        if let ["#define", name, value] = Vec::from_iter(line.split_whitespace())[..] {
            let constant = match value.strip_suffix('u').and_then(number) {
                Some(number) => Some(format!("{number}u")),
                None => value.starts_with('"').then(|| value.to_owned()),
            };
            found.extend(constant.map(|value| format!("#define{name}{value}")));
        }
        if !open.is_empty()
            || ["typedef", "OPDOCK_PLUGIN_EXPORT"].iter().any(|x| line.starts_with(x))
        {
            open += &without_spaces(line);
            if open.matches('{').count() == open.matches('}').count() {
                found.insert(std::mem::take(&mut open));
            }
        }
    }
    found
}

#[test]
fn the_header_declares_what_rust_does_and_nothing_else() {
    let (rust, c) = (rust_declarations(), c_declarations(&header()));
    let [lacks, adds] = [rust.difference(&c), c.difference(&rust)].map(Vec::from_iter);
    assert!(rust == c, "the header lacks {lacks:#?}\nand has {adds:#?}");
}

#[test]
fn the_comparison_sees_each_kind_of_drift() {
    let header = header();
    let unchanged = c_declarations(&header);
    for (right, wrong) in [
        ("uint32_t storage;", "uint64_t storage;"),
        ("uint32_t first_group;", "uint32_t first;"),
        ("uint8_t uuid[16];", "uint8_t uuid[8];"),
        ("uint64_t len, OpdockTicket *out", "OpdockTicket *out, uint64_t len"),
        ("void (*unload)", "OpdockStatus (*unload)"),
        ("typedef uint64_t OpdockTicket", "typedef uint32_t OpdockTicket"),
        ("OPDOCK_ROLE_STATE 4u", "OPDOCK_ROLE_STATE 5u"),
        ("#define OPDOCK_DTYPE_MXFP4 39u", ""),
        ("COST \"cost\"", "COST \"costs\""),
        ("opdock_plugin_entry(const OpdockHost *host)", "opdock_plugin_entry(void)"),
    ] {
        assert!(
            c_declarations(&header.replace(right, wrong)) != unchanged,
            "{wrong:?} went unseen"
        );
    }
}

/// Gathers each struct that `layout` leads to, through fields, pointers and functions.
fn walk(layout: &'static TypeLayout, found: &mut BTreeMap<&str, &'static TypeLayout>) {
    found.insert(layout.name(), layout);
    for field in layout.get_fields().into_iter().flatten().chain(layout.phantom_fields()) {
        let functions = field.function_range().iter();
        let parameters = functions.flat_map(|function| function.param_type_layouts.iter());
        parameters.map(|get| get()).chain([field.layout()]).for_each(|next| walk(next, found));
    }
}

/// Each struct's size and each field's place, as Rust has them: C expressions and their values.
pub fn rust_layout() -> Vec<String> {
    let mut layouts = BTreeMap::new();
    for root in [
        Tables::LAYOUT,
        ext::Prepare::LAYOUT,
        ext::PackWeights::LAYOUT,
        ext::Cost::LAYOUT,
        ext::HostImport::LAYOUT,
        ext::Async::LAYOUT,
        ext::Profile::LAYOUT,
        ext::OpSchema::LAYOUT,
    ] {
        walk(root, &mut layouts);
    }
    let mut facts = Vec::new();
    for (name, _) in rust_structs(&rust_sources()) {
        let layout = layouts.get(name).unwrap_or_else(|| panic!("no root above leads to {name}"));
        assert_eq!(layout.repr_attr(), ReprAttr::C, "{name}");
        facts.push(format!("sizeof(Opdock{name}) == {}", layout.size()));
        let mut end = 0usize;
        for field in layout.get_fields().unwrap() {
            let (size, alignment) = (field.layout().size(), field.layout().alignment());
            let (field, offset) = (field.name(), end.next_multiple_of(alignment));
            facts.push(format!("offsetof(Opdock{name}, {field}) == {offset}"));
            facts.push(format!("sizeof(((Opdock{name} *)0)->{field}) == {size}"));
            end = offset + size;
        }
    }
    facts
}

#[test]
fn a_c_compiler_lays_the_structs_out_as_rust_does() {
    let checks: String = rust_layout().iter().map(|fact| format!("assert({fact});\n")).collect();
    build_and_run(C, &checks);
}

#[test]
fn each_function_states_its_ownership_threads_and_errors() {
    let header = header();
    let (tables, _helpers) = header.split_once("/* ---- Helpers").unwrap();
    let mut functions = 0;
    for (comment, rest) in tables.split("/*").filter_map(|part| part.split_once("*/")) {
        // Only the first sink has a comment; the others refer to it.
        let declared = rest.matches(" (*").count() + rest.matches(" *(*").count()
            - rest.matches("(*put)").count()
            + rest.matches("opdock_plugin_entry(").count();
        assert!(declared <= 1, "one comment serves several functions: {rest}");
        for term in ["Ownership: ", "Threads: ", "Errors: "] {
            assert!(declared == 0 || comment.contains(term), "no {term:?} for {rest}");
        }
        functions += declared;
    }
    let sources = rust_sources();
    let in_tables = rust_structs(&sources).map(|(_, body)| body.matches(" fn(").count());
    assert_eq!(functions, in_tables.sum::<usize>() + 1);
}

#[test]
fn the_helpers_work_in_c_and_cpp() {
    let mut main = r#"
        uint64_t shape[] = {3, 1, 64}, dense[] = {68, 5, 34}, gaps[] = {102, 68, 34};
        OpdockTensor a = {OPDOCK_DTYPE_Q8_0, 0, 0, 0, OPDOCK_SLICE(shape), OPDOCK_SLICE(dense), 0, 0};
        OpdockTensor b = a;
        b.strides.data = gaps;
        assert(opdock_tensor_len(&a) == 192 && opdock_is_dense(&a) && !opdock_is_dense(&b));
        assert(opdock_same_shape(&a, &b));
        b.shape.len = 0;
        assert(!opdock_same_shape(&a, &b) && opdock_tensor_len(&b) == 1 && opdock_is_dense(&b));

        OpdockAttr attrs[] = {
            {OPDOCK_STR("eps"), OPDOCK_ATTR_KIND_FLOAT, 0, 0.5, {NULL, 0}, {NULL, 0}},
            {OPDOCK_STR("k"), OPDOCK_ATTR_KIND_INT, 7, 0, {NULL, 0}, {NULL, 0}},
        };
        OpdockNode node = {OPDOCK_STR("op"), {NULL, 0}, {NULL, 0}, {NULL, 0}, OPDOCK_SLICE(attrs)};
        const char *both[] = {"k", "eps", NULL};
        assert(opdock_str_is(node.op, "op") && !opdock_str_is(node.op, "o"));
        assert(opdock_str_is(node.name, "") && !opdock_attr(&node, "ep"));
        assert(opdock_attr_real(&node, "eps", 1) == 0.5 && opdock_attr_real(&node, "k", 1) == 7);
        assert(opdock_attr_integer(&node, "k", 1) == 7 && opdock_attr_integer(&node, "n", 1) == 1);
        assert(!opdock_unknown_attr(&node, both) && opdock_unknown_attr(&node, both + 1) == attrs + 1);

        uint32_t flag = 0;
        OpdockCall call = {{NULL, NULL}, &flag};
        assert(!opdock_cancelled(&call));
        flag = 1;
        assert(opdock_cancelled(&call) && opdock_dtype_info(OPDOCK_DTYPE_ABSENT).block_bytes == 0);
    "#
    .to_owned();
    for dtype in DType::ALL {
        let info = format!("opdock_dtype_info({})", dtype.code());
        let (len, bytes) = (dtype.block_len(), dtype.block_bytes());
        main += &format!("assert(strcmp({info}.name, \"{dtype}\") == 0);\n");
        main += &format!("assert({info}.block_len == {len} && {info}.block_bytes == {bytes});\n");
    }
    for language in [C, ["c++", "-std=c++11", "-xc++"], ["c++", "-std=c++20", "-xc++"]] {
        build_and_run(language, &main);
    }
}
