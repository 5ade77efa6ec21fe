//! The plugin through the SDK's traits. The ignored tests need a ggml, in `OPDOCK_TEST_GGML`;
//! .ci/ggml runs them.

use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use opdock_ggml::Ggml;
use opdock_sdk::{
    Buffers, Cancel, DType, Device, DeviceKind, ErrorKind, Group, Node, Options, Plugin, Result,
    Subgraph, Tensor, TensorType, Usage,
};

fn load(options: &[(&str, &str)]) -> Result<Ggml> {
    Ggml::load(&Options(options.iter().map(|&(name, text)| (name.into(), text.into())).collect()))
}

fn installed() -> String {
    std::env::var("OPDOCK_TEST_GGML").expect("OPDOCK_TEST_GGML names llama.cpp's prefix")
}

#[test]
fn it_is_off_until_it_has_a_path() {
    let reason = load(&[]).unwrap().devices().unwrap_err().message;
    assert!(reason.contains("--option ggml.path=DIR"), "{reason}");
}

#[test]
fn a_wrong_option_is_named() {
    let here = env!("CARGO_MANIFEST_DIR");
    for (options, cause) in [
        (&[("path", "/no/such/folder")][..], "the option path is \"/no/such/folder\""),
        (&[("path", here)], "there is no libggml"),
        (&[("path", concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml"))], "expected a folder"),
        (&[("path", here), ("rpc", "localhost:http")], "expected HOST:PORT"),
        (&[("rpc", "localhost:50052")], "needs the option path"),
        (&[("threads", "0")], "the option threads"),
    ] {
        let error = load(options).err().unwrap();
        assert!(
            error.kind == ErrorKind::InvalidArgument && error.message.contains(cause),
            "{error}"
        );
    }
}

#[test]
#[ignore = "needs a ggml"]
fn two_registries_share_one_installation() {
    let count = || load(&[("path", &installed())]).unwrap().devices().unwrap().len();
    assert_eq!(count(), count());
}

#[test]
#[ignore = "needs a ggml"]
fn a_run_stops_soon_after_it_is_cancelled_and_the_device_goes_on() {
    const SIDE: usize = 512;
    const BYTES: usize = SIDE * SIDE * 4;

    let plugin = load(&[("path", &installed()), ("threads", "1")]).unwrap();
    let cpu = plugin.devices().unwrap().iter().position(|info| info.kind == DeviceKind::Cpu);
    let mut device = plugin.open(cpu.unwrap(), &Options::default()).unwrap();
    let (mut buffers, memory) =
        (Buffers::default(), device.allocate(3 * BYTES, Usage::Work).unwrap());
    device.write(&memory, 0, &1f32.to_le_bytes().repeat(SIDE * SIDE)).unwrap();
    let buffer = buffers.insert(memory.clone(), 3 * BYTES);
    let matrix = |at: u32| Tensor {
        buffer,
        offset: at as usize * BYTES,
        ..Tensor::dense(TensorType::new(DType::F32, [SIDE, SIDE]), at)
    };
    let square_into = |at| {
        let (inputs, outputs) = (vec![Some(matrix(0)); 2], vec![matrix(at)]);
        let node = Node {
            op: "mul_mat".into(),
            name: "square".into(),
            inputs,
            outputs,
            attrs: Default::default(),
        };
        Group { nodes: vec![node], tag: 0, scratch: Default::default() }
    };
    let mut compile =
        |groups| device.compile(&Subgraph { groups }, &buffers, Cancel::never()).unwrap();
    // Many seconds of work on any processor, before the one node that writes the last matrix.
    let mut long = compile([vec![square_into(1); 5000], vec![square_into(2)]].concat());
    let mut short = compile(vec![square_into(2)]);

    let flag = AtomicU32::new(0);
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| {
            std::thread::sleep(Duration::from_millis(100));
            flag.store(1, Ordering::Relaxed);
        });
        device.run(&mut long, Cancel(&flag))
    });
    assert_eq!(outcome.unwrap_err().kind, ErrorKind::Cancelled);
    let mut first = [0; 4];
    device.read(&memory, 2 * BYTES, &mut first).unwrap();
    assert_eq!(f32::from_le_bytes(first), 0.0);

    device.run(&mut short, Cancel::never()).unwrap();
    device.read(&memory, 2 * BYTES, &mut first).unwrap();
    assert_eq!(f32::from_le_bytes(first), SIDE as f32);
}
