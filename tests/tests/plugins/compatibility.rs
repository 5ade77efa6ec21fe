//! A plugin may know less than the host does, or more. `.ci/templates` tries another compiler.

use opdock_tests::opdock;

use crate::CPlugin;

fn passes_check(edits: &[(&str, &str)]) {
    let plugin = CPlugin::new("mine", edits);
    let checked = opdock("check --device mine --op relu").flag("--plugin", &plugin.library).json();
    assert!(checked["passed"].as_u64() > Some(10) && checked["failed"] == 0, "{checked}");
}

#[test]
fn a_plugin_that_knows_no_extension_works() {
    passes_check(&[("? &schema : NULL", "? NULL : NULL")]);
}

#[test]
fn a_plugin_from_the_future_works() {
    passes_check(&[
        // It gives up unless the host answers that it lacks what is asked for.
        ("(void)host;", "if (host->extension((OpdockStr)OPDOCK_STR(\"telepathy\"))) return NULL;"),
        ("OPDOCK_DEVICE_KIND_SOFTWARE", "4711"),
    ]);
}
