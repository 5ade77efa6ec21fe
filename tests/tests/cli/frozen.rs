//! A graph file of version 1, with the results that it gave then.

use opdock_tests::{opdock, repository_path};
use safetensors::SafeTensors;

#[test]
fn the_frozen_graph_gives_its_results() {
    let (frozen, folder) = (repository_path("tests/frozen/1.0"), tempfile::tempdir().unwrap());
    let output = folder.path().join("out.safetensors");
    (opdock("exec --device cpu").arg(frozen.join("graph.json")))
        .flag("--inputs", frozen.join("inputs.safetensors"))
        .flag("-o", &output)
        .succeeds();
    let files = [output, frozen.join("outputs.safetensors")].map(|x| std::fs::read(x).unwrap());
    let [found, wanted] = files.each_ref().map(|file| SafeTensors::deserialize(file).unwrap());
    assert_eq!((found.len(), wanted.len()), (4, 4));
    for (name, wanted) in wanted.tensors() {
        let found = found.tensor(&name).unwrap();
        assert_eq!((found.dtype(), found.shape()), (wanted.dtype(), wanted.shape()), "{name}");
        for (a, b) in found.data().as_chunks().0.iter().zip(wanted.data().as_chunks().0) {
            let (a, b) = (f32::from_le_bytes(*a), f32::from_le_bytes(*b));
            assert!((a - b).abs() < 1e-4, "{name}: {a}, not {b}");
        }
    }
}
