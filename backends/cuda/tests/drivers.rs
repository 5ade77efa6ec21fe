//! What the plugin does when the driver or NVRTC is missing, a stub, too old or failing. A process
//! loads one driver for good, so each case builds `driver.c` and asks in a process of its own.
#![cfg(target_os = "linux")]

use std::process::Command;

use libloading::Library;
use opdock_cuda::Cuda;
use opdock_sdk::{
    Buffers, Cancel, DType, Device, ErrorKind, Group, Node, Options, Plugin, Subgraph, Tensor,
    TensorType, Usage,
};

const ANSWER: &str = "answer: ";
const STAND_IN: &str = "libcuda.so";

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
fn answer(driver: [u32; 3], flags: &[&str], nvrtc: &str) -> String {
    let text = output_of("there_are_devices_or_a_reason", driver, flags, nvrtc);
    text.split_once(ANSWER).unwrap().1.lines().next().unwrap().to_owned()
}

/// Runs a test, which must pass, with such a driver.
fn output_of(
    test: &str,
    [start, version, capability]: [u32; 3],
    flags: &[&str],
    nvrtc: &str,
) -> String {
    let folder = tempfile::tempdir().unwrap();
    let built = Command::new("cc")
        .args(["-shared", "-fPIC", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/driver.c")])
        .args([format!("-DSTART={start}"), format!("-DVERSION={version}")])
        .arg(format!("-DCAPABILITY={capability}"))
        .args(flags)
        .arg("-o")
        .arg(folder.path().join(STAND_IN))
        .status();
    assert!(built.unwrap().success());
    let output = Command::new(std::env::current_exe().unwrap())
        .args(["--exact", test, "--nocapture"])
        .env("LD_LIBRARY_PATH", folder.path())
        .env("NVRTC", nvrtc)
        .output()
        .unwrap();
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// The stand-in driver, with the stand-in NVRTC inside it. In the parent process it is `None`, once
/// `test` has passed in a child.
fn stand_in(test: &str) -> Option<Library> {
    if std::env::var("NVRTC").as_deref() == Ok(STAND_IN) {
        // SAFETY: it is `driver.c`, which has no initialisers.
        return Some(unsafe { Library::new(STAND_IN) }.unwrap());
    }
    let nvrtc = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/nvrtc.c");
    assert!(output_of(test, [0, 13000, 90], &[nvrtc], STAND_IN).contains("1 passed"));
    None
}

type Gpu = <Cuda as Plugin>::Device;

/// A device without graphs, and two launches for it.
fn two_launches() -> (Gpu, Buffers<<Gpu as Device>::Buffer>, <Gpu as Device>::Executable) {
    let plugin = Cuda::load(&options(STAND_IN)).unwrap();
    plugin.devices().unwrap();
    let mut gpu = plugin.open(0, &Options([("graphs".into(), "off".into())].into())).unwrap();
    let mut buffers = Buffers::default();
    let [x, y] = [0, 1].map(|storage| Tensor {
        buffer: buffers.insert(gpu.allocate(256, Usage::Work).unwrap(), 256),
        ..Tensor::dense(TensorType::new(DType::F32, [64]), storage)
    });
    let (inputs, outputs) = (vec![Some(x)], vec![y]);
    let node =
        Node { op: "neg".into(), name: "n".into(), inputs, outputs, attrs: Default::default() };
    let group = || Group { nodes: vec![node.clone()], tag: 0, scratch: Default::default() };
    let work = gpu.compile(&Subgraph { groups: vec![group(), group()] }, &buffers, Cancel::never());
    (gpu, buffers, work.unwrap())
}

#[test]
fn the_applications_context_stays_current() {
    const OWN: usize = 16;
    let Some(driver) = stand_in("the_applications_context_stays_current") else { return };
    // SAFETY: these are the functions' types in `driver.c`, where a context is any number.
    let (get, set) = unsafe {
        (
            driver.get::<extern "C" fn(&mut usize) -> i32>(b"cuCtxGetCurrent").unwrap(),
            driver.get::<extern "C" fn(usize) -> i32>(b"cuCtxSetCurrent").unwrap(),
        )
    };
    set(OWN);
    let (mut gpu, buffers, mut work) = two_launches();
    gpu.run(&mut work, Cancel::never()).and_then(|()| gpu.wait(&mut work)).unwrap();
    gpu.release(work);
    drop((buffers, gpu));
    let mut current = 0;
    get(&mut current);
    assert_eq!(current, OWN);
}

#[test]
fn a_failed_launch_leaves_no_work_and_says_whether_the_device_is_lost() {
    let test = "a_failed_launch_leaves_no_work_and_says_whether_the_device_is_lost";
    let Some(driver) = stand_in(test) else { return };
    let (mut gpu, _buffers, mut work) = two_launches();
    // All but the first came after CUDA 12.0.
    for (status, kind) in [
        (2, ErrorKind::OutOfMemory),
        (912, ErrorKind::Internal),
        (226, ErrorKind::DeviceLost),
        (721, ErrorKind::DeviceLost),
    ] {
        // SAFETY: each is an int of `driver.c`, which no other thread uses.
        unsafe {
            let variable = |name: &str| *driver.get::<*mut i32>(name.as_bytes()).unwrap();
            (*variable("good_launches"), *variable("launch_status")) = (1, status);
            assert_eq!(gpu.run(&mut work, Cancel::never()).unwrap_err().kind, kind);
            assert_eq!(*variable("is_busy"), 0);
        }
    }
}

#[test]
fn less_shared_memory_turns_wgmma_off() {
    let Some(_driver) = stand_in("less_shared_memory_turns_wgmma_off") else { return };
    for (kibibytes, expected) in [("99", false), ("227", true)] {
        let both = [("nvrtc", STAND_IN), ("shared_memory", kibibytes)];
        let options = Options(both.map(|(name, value)| (name.into(), value.into())).into());
        let devices = Cuda::load(&options).unwrap().devices().unwrap();
        assert_eq!(devices[0].features.contains(&"wgmma".into()), expected);
    }
}

#[test]
fn a_driver_that_cannot_work_is_named() {
    for (driver, flags, reason) in [
        ([34, 13000, 90], &[][..], "the toolkit's stub"),
        ([100, 13000, 90], &[], "no CUDA-capable device is detected (CUDA error 100)"),
        ([0, 11080, 90], &[], "it has CUDA 11.8, and 12.0 or later is needed"),
        ([0, 13000, 90], &["-DcuInit=other"], "it lacks cuInit"),
        ([0, 13000, 90], &["-DcuDriverGetVersion=other"], "it lacks cuDriverGetVersion"),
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
