//! The input is the text of a graph file.

use opdock::file::GraphFile;
use opdock::{Array, Error, Graph, Registry};

use super::Depth;
use super::choices::Choices;
use super::exercise::{SMALL, exercise};

/// The examples, and a file for each of the validator's seeds, so that most ops appear.
pub fn seeds() -> Vec<Vec<u8>> {
    let examples = ["attention", "convolution", "experts", "linear"].map(|name| {
        std::fs::read(crate::repository_path(&format!("examples/{name}.json"))).expect("it exists")
    });
    let made = super::validator::seeds().into_iter().filter_map(|seed| {
        let (graph, outputs) = super::validator::graph(&mut Choices(&seed));
        opdock::file::write(&graph, &outputs).ok().map(String::into_bytes)
    });
    examples.into_iter().chain(made).collect()
}

/// Parses it, builds it, and goes on as the validator's target does.
pub fn check(registry: &Registry, bytes: &[u8]) -> Depth {
    let Ok(file) = String::from_utf8_lossy(bytes).parse::<GraphFile>() else {
        return Depth::Refused;
    };
    let built = file.build(Graph::new(), |input| match input.ty.len() {
        len if len <= 64 * SMALL => Array::zeros(input.ty.clone()),
        _ => Err(Error::NoRoom("too large to try".into())),
    });
    let Ok(built) = built else { return Depth::Read };
    assert_eq!(
        (built.inputs.len(), built.outputs.len()),
        (file.inputs().len(), file.outputs().len())
    );
    let choices = [bytes.len() as u8, bytes.len() as u8 >> 1];
    exercise(registry, &built.graph, &built.outputs, &mut Choices(&choices))
}
