//! Makes a graph of a graph file, and asks C for the values of its constants and state.

use std::ffi::{c_char, c_void};

use opdock::file::{FileInput, GraphFile, Role};
use opdock::{Array, Registry};

use crate::arguments::{Text, c_string};
use crate::error::{Error, Result, Status, guard};
use crate::graph::{Dtype, Graph};
use crate::handle::{Const, New};
use crate::monitor::User;

type FillFn = Option<
    unsafe extern "C" fn(
        user: User,
        name: *const c_char,
        dtype: Dtype,
        shape: *const u64,
        rank: usize,
        data: *mut c_void,
        size: usize,
    ) -> bool,
>;

fn values(input: &FileInput, fill: FillFn, user: User) -> opdock::Result<Array> {
    let FileInput { name, ty, role, .. } = input;
    let mut array = Array::zeros(ty.clone())?;
    let lacking = |why| Err(opdock::Error::Invalid(format!("{name:?} has no values: {why}")));
    let Some(fill) = fill else {
        return if *role == Role::State { Ok(array) } else { lacking("`fill` is null") };
    };
    let (name, dtype) = (c_string(name), Dtype(ty.dtype.code()));
    let shape = Vec::from_iter(ty.shape.iter().map(|&extent| extent as u64));
    let data = array.as_bytes_mut().as_mut_ptr().cast();
    // SAFETY: C gave the callback for this call, and each pointer has the length that goes with it.
    let filled =
        unsafe { fill(user, name.as_ptr(), dtype, shape.as_ptr(), shape.len(), data, ty.bytes()) };
    if filled { Ok(array) } else { lacking("`fill` returned false") }
}

fn build(registry: &Registry, file: &GraphFile, fill: FillFn, user: User) -> Result<Graph> {
    let built = file.build(registry.graph(), |input| values(input, fill, user))?;
    Ok(Graph::new(built.graph, built.outputs))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_graph_read(
    registry: Const<Registry>,
    path: Text,
    fill: FillFn,
    user: User,
    out: New<Graph>,
    error: New<Error>,
) -> Status {
    let read = || {
        let (registry, path) = (registry.get("registry")?, path.path("path")?);
        let in_file = |cause| Error::new(Status::FILE, format_args!("{}: {cause}", path.display()));
        build(&registry, &GraphFile::read(path).map_err(in_file)?, fill, user)
    };
    guard(error, || out.make(read))
}

#[unsafe(no_mangle)]
extern "C" fn opdock_graph_parse(
    registry: Const<Registry>,
    json: Text,
    fill: FillFn,
    user: User,
    out: New<Graph>,
    error: New<Error>,
) -> Status {
    let parse = || build(&*registry.get("registry")?, &json.get("json")?.parse()?, fill, user);
    guard(error, || out.make(parse))
}
