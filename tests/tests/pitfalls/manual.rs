//! docs/reliability.md names only tests that exist.

use std::path::Path;

use opdock_tests::repository_path;

fn sources(folder: &Path, all: &mut String) {
    for path in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        if path.is_dir() && !path.ends_with("target") {
            sources(&path, all);
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            *all += &std::fs::read_to_string(path).unwrap();
        }
    }
}

#[test]
fn each_known_fault_names_tests_that_exist() {
    let mut code = String::new();
    for folder in ["abi", "backends", "host", "tests"] {
        sources(&repository_path(folder), &mut code);
    }
    // A test is a function, or a line of the macro that plants faults for the conformance kit.
    let functions = code.split("#[test]").skip(1).filter_map(|rest| rest.split_once("fn "));
    let planted = code.lines().filter(|line| line.contains("\" shows \""));
    let names = functions.map(|(_, rest)| rest).chain(planted.map(str::trim_start));
    let tests = Vec::from_iter(names.filter_map(|rest| rest.split(['(', ':']).next()));

    let page = std::fs::read_to_string(repository_path("docs/reliability.md")).unwrap();
    let tables = page.split("| fault | test |\n|---|---|\n").skip(1);
    let rows =
        Vec::from_iter(tables.flat_map(|rest| rest.lines().take_while(|line| !line.is_empty())));
    assert!(rows.len() >= 34, "{rows:?}");
    for row in rows {
        let cell = row.trim_end_matches('|').rsplit('|').next().unwrap();
        for name in cell.split(',').map(|name| name.trim_matches([' ', '`'])) {
            assert!(tests.contains(&name), "there is no test {name:?}");
        }
    }
}
