//! What the plugin says when the driver or NVRTC is missing, a stub or too old. A process loads one
//! driver for good, so each case builds `driver.c` and asks in a process of its own.
#![cfg(target_os = "linux")]

use std::process::Command;

use opdock_cuda::Cuda;
use opdock_sdk::{ErrorKind, Options, Plugin};

const ANSWER: &str = "answer: ";

fn options(nvrtc: &str) -> Options {
    Options([("nvrtc".into(), nvrtc.into())].into())
}

/// Also the child process of [`answer`].
#[test]
fn there_are_devices_or_a_reason() {
    let options = std::env::var("NVRTC").map_or_else(|_| Options::default(), |path| options(&path));
    match Cuda::load(&options).unwrap().devices() {
        Ok(devices) => println!("{ANSWER}{} {:?}", devices[0].name, devices[0].features),
        Err(error) => {
            assert_eq!(error.kind, ErrorKind::Unsupported, "{error}");
            assert!(
                error.message.contains("driver")
                    || error.message.contains("NVRTC")
                    || error.message.contains("capability"),
                "{error}"
            );
            println!("{ANSWER}{}", error.message);
        }
    }
}

/// The plugin's answer with a driver that has this status of `cuInit`, version and capability.
fn answer([start, version, capability]: [u32; 3], flags: &[&str], nvrtc: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let built = Command::new("cc")
        .args(["-shared", "-fPIC", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/driver.c")])
        .args([format!("-DSTART={start}"), format!("-DVERSION={version}")])
        .arg(format!("-DCAPABILITY={capability}"))
        .args(flags)
        .arg("-o")
        .arg(folder.path().join("libcuda.so"))
        .status();
    assert!(built.unwrap().success());
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", "there_are_devices_or_a_reason", "--nocapture"])
        .env("LD_LIBRARY_PATH", folder.path())
        .env("NVRTC", nvrtc)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    text.split_once(ANSWER).unwrap().1.lines().next().unwrap().to_owned()
}

#[test]
fn a_driver_that_cannot_work_is_named() {
    for (driver, flags, reason) in [
        ([34, 13000, 90], &[][..], "the toolkit's stub"),
        ([100, 13000, 90], &[], "no CUDA-capable device is detected (CUDA error 100)"),
        ([0, 11080, 90], &[], "it has CUDA 11.8, and 12.0 or later is needed"),
        ([0, 13000, 90], &["-DcuInit=other"], "it lacks cuInit"),
    ] {
        let answer = answer(driver, flags, "unused");
        assert!(answer.contains(reason), "{answer}");
    }
}

#[test]
fn a_missing_or_false_nvrtc_is_named() {
    for (nvrtc, reason) in
        [("/no/libnvrtc.so", "NVRTC did not load"), ("libm.so.6", "is not NVRTC")]
    {
        let answer = answer([0, 13000, 90], &[], nvrtc);
        assert!(answer.contains(reason), "{answer}");
    }
}

#[test]
fn a_card_gets_its_tiers_or_a_reason() {
    let Ok(nvrtc) = std::env::var("NVRTC") else {
        return eprintln!("skipped: NVRTC does not name a library");
    };
    for (version, capability, expected) in [
        (13000, 75, r#"["sm_75", "graphs", "tensor_cores"]"#),
        (13000, 90, r#"["sm_90", "graphs", "tensor_cores", "overlap", "wgmma"]"#),
        (13000, 70, "compute capability 7.0, and 7.5 or later is needed"),
        (13000, 990, "does not know"),
        (12040, 90, "a driver for CUDA 12.4, which cannot load what NVRTC 13"),
    ] {
        let answer = answer([0, version, capability], &[], &nvrtc);
        assert!(answer.contains(expected), "{answer}");
    }
}
