//! Quantised weights and caches give the logits of their f32 values, to within their rounding.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use half::{bf16, f16};
use opdock::ops::blocks::decode;
use opdock::{DType, Policy, Registry};
use opdock_models::{Checkpoint, ContextOptions, Entry, Model};
use opdock_tests::gguf::{Gguf, Tensor};
use opdock_tests::has_vulkan;
use safetensors::Dtype;
use safetensors::tensor::TensorView;

use crate::{assert_close, backends, logits, seeded_folder, seeded_tokens};

/// What rounding a product's input to 8 bits may cost a logit, as a share of their spread.
const ROUNDED_INPUTS: f32 = 0.1;

/// Random bytes that are a block of small values, and those values.
fn random_block(dtype: DType, random: &mut fastrand::Rng) -> (Vec<u8>, Vec<f32>) {
    let (mut bytes, mut values) = (vec![0; dtype.block_bytes()], vec![0.0; dtype.block_len()]);
    loop {
        random.fill(&mut bytes);
        match dtype {
            DType::F16 => values[0] = bytemuck::pod_read_unaligned::<f16>(&bytes).to_f32(),
            DType::BF16 => values[0] = bytemuck::pod_read_unaligned::<bf16>(&bytes).to_f32(),
            _ => decode(dtype, &bytes, &mut values),
        }
        let square = values.iter().map(|value| value * value).sum::<f32>() / values.len() as f32;
        if (0.02..0.1).contains(&square.sqrt()) {
            return (bytes, values);
        }
    }
}

#[test]
fn a_model_with_each_matrix_in_another_format_gives_the_logits_of_its_values() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut mixed = Gguf::llama(256, 4, 256);
    let mut exact = mixed.clone();
    let mut formats = DType::ALL.iter().filter(|dtype| !dtype.is_int() && **dtype != DType::F32);
    let matrices = mixed.tensors.iter_mut().filter(|(_, tensor)| tensor.shape.len() == 2);
    for ((name, tensor), &dtype) in matrices.zip(&mut formats) {
        let pool: Vec<_> = (0..256).map(|_| random_block(dtype, &mut random)).collect();
        let count = tensor.shape.iter().product::<usize>() / dtype.block_len();
        let (bytes, values): (Vec<_>, Vec<_>) =
            (0..count).map(|_| pool[random.usize(..pool.len())].clone()).unzip();
        exact.tensors.insert(name.clone(), Tensor::f32(&tensor.shape, &values.concat()));
        (tensor.code, tensor.bytes) = (dtype.code(), bytes.concat());
    }
    assert_eq!(formats.next(), None, "the model needs more matrices");

    let folder = tempfile::tempdir().unwrap();
    assert_same_logits(&mixed.write(&folder, "mixed.gguf"), &exact.write(&folder, "exact.gguf"));
}

#[track_caller]
fn assert_same_logits(quantised: &Path, exact: &Path) {
    let tokens = seeded_tokens(1, 21);
    let expected = logits(exact, &tokens, "--device cpu");
    for device in backends() {
        let found = logits(quantised, &tokens, &format!("{device} --batch 20"));
        assert_close(&found, &expected, ROUNDED_INPUTS, device);
    }
}

/// Tensors for a safetensors file: each one's dtype, shape and bytes.
type Stored = BTreeMap<String, (Dtype, Vec<usize>, Vec<u8>)>;

/// Seeded experts as gpt-oss is published, and their values as transformers unpacks them.
fn add_experts(name: &str, [outputs, inputs]: [usize; 2], [packed, exact]: &mut [Stored; 2]) {
    const EXPERTS: usize = 4;
    const MAGNITUDES: [f32; 8] = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0];

    let mut random = fastrand::Rng::with_seed((packed.len() + outputs) as u64);
    let count = EXPERTS * outputs * inputs;
    let codes: Vec<_> = (0..count / 2).map(|_| random.u8(..)).collect();
    let exponents: Vec<_> = (0..count / 32).map(|_| random.u8(121..124)).collect();
    let mut values = vec![0.0; count];
    for index in 0..count {
        let code = usize::from(codes[index / 2] >> (index % 2 * 4));
        let size = MAGNITUDES[code & 7] * 2f32.powi(i32::from(exponents[index / 32]) - 127);
        let (expert, row, column) =
            (index / inputs / outputs, index / inputs % outputs, index % inputs);
        values[(expert * inputs + column) * outputs + row] =
            if code & 8 == 0 { size } else { -size };
    }
    let floats = |shape: &[usize], values: &[f32]| {
        (Dtype::F32, shape.to_vec(), bytemuck::cast_slice(values).to_vec())
    };
    let blocks = [EXPERTS, outputs, inputs / 32];
    packed.remove(name);
    packed.insert(format!("{name}_blocks"), (Dtype::U8, [&blocks[..], &[16]].concat(), codes));
    packed.insert(format!("{name}_scales"), (Dtype::U8, blocks.into(), exponents));
    exact.insert(name.into(), floats(&[EXPERTS, inputs, outputs], &values));
    for file in [packed, exact] {
        file.insert(
            format!("{name}_bias"),
            floats(&[EXPERTS, outputs], &values[..EXPERTS * outputs]),
        );
    }
}

#[test]
fn mxfp4_experts_in_safetensors_give_the_logits_of_their_values() {
    let saved = seeded_folder("gpt-oss");
    let stored = Checkpoint::open(&saved).unwrap();
    let stored = stored.tensors().iter().map(|(name, tensor)| {
        (name.clone(), (Dtype::BF16, tensor.shape.clone(), tensor.bytes().to_vec()))
    });
    let mut files: [Stored; 2] = [stored.clone().collect(), stored.collect()];
    // In the last layer only, where rounding cannot change the choice of an expert.
    add_experts("model.layers.1.mlp.experts.gate_up_proj", [128, 32], &mut files);
    add_experts("model.layers.1.mlp.experts.down_proj", [32, 64], &mut files);
    let [packed, exact] = files.map(|tensors| {
        let folder = tempfile::tempdir().unwrap();
        fs::copy(saved.join("config.json"), folder.path().join("config.json")).unwrap();
        let views = tensors.iter().map(|(name, (dtype, shape, bytes))| {
            (name, TensorView::new(*dtype, shape.clone(), bytes).unwrap())
        });
        safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors"))
            .unwrap();
        folder
    });
    assert_same_logits(packed.path(), exact.path());
}

/// Each dtype of a cache, and the error of its values, as a share of their size.
const CACHES: [(DType, f32); 9] = [
    (DType::F32, 1e-5),
    (DType::F16, 3e-4),
    (DType::BF16, 2e-3),
    (DType::Q8_0, 6e-3),
    (DType::Q5_1, 0.04),
    (DType::Q5_0, 0.045),
    (DType::Q4_1, 0.08),
    (DType::Q4_0, 0.09),
    (DType::Q1_0, 0.6),
];

/// Checks that each of these pairs of [`CACHES`] takes its size, and costs the logits no more than
/// its own error.
fn check_caches(device: &str, pairs: impl Iterator<Item = [usize; 2]>) {
    const LENGTH: usize = 64;
    const HEAD_SIZE: usize = 128;

    // With weights this small, an error does not grow on its way to the logits.
    let mut file = Gguf::llama(2 * HEAD_SIZE, 2, 32);
    for tensor in file.tensors.values_mut().filter(|tensor| tensor.shape.len() == 2) {
        let values =
            tensor.bytes.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes) / 3.0);
        *tensor = Tensor::f32(&tensor.shape, &Vec::from_iter(values));
    }
    let folder = tempfile::tempdir().unwrap();
    let model = Model::new(Checkpoint::open(file.write(&folder, "model.gguf")).unwrap()).unwrap();
    let registry = Registry::builder().option("vulkan.validation", "on").build().unwrap();
    let policy = Policy::default().with_devices([device]);
    let entries = seeded_tokens(1, 21).into_iter().map(|token| Entry::new(0, token));
    let entries = Vec::from_iter(entries);
    let run = |kv_types: [DType; 2]| {
        let options = ContextOptions::default().with_length(LENGTH).with_kv_types(kv_types);
        let mut context = model.context(registry.workspace(&policy).unwrap(), options).unwrap();
        let row: usize = kv_types.iter().map(|dtype| dtype.row_bytes(HEAD_SIZE)).sum();
        assert_eq!(context.placement().memory()[0].state, 2 * LENGTH * row, "{kv_types:?}");
        let steps = entries.chunks(20).flat_map(|step| context.feed_batch(step).unwrap().to_vec());
        Vec::from_iter(steps)
    };
    let length = |values: &mut dyn Iterator<Item = f32>| values.map(|x| x * x).sum::<f32>().sqrt();
    let exact = run([DType::F32; 2]);
    for [(keys, key_error), (values, value_error)] in pairs.map(|pair| pair.map(|at| CACHES[at])) {
        let found = run([keys, values]);
        let error = length(&mut found.iter().zip(&exact).map(|(found, exact)| found - exact))
            / length(&mut exact.iter().copied());
        assert!(error < 2.0 * key_error.hypot(value_error), "{keys},{values}: {error}");
    }
}

#[test]
fn a_cache_may_be_any_pair_on_the_cpu() {
    let count = CACHES.len();
    check_caches("cpu", (0..count * count).map(|pair| [pair / count, pair % count]));
}

// Each pair compiles its own shaders, so here each dtype holds the keys once and the values once.
#[test]
fn a_cache_may_be_of_any_dtype_on_vulkan() {
    if has_vulkan() {
        let count = CACHES.len();
        check_caches("vulkan", (0..count).map(|keys| [keys, (keys + 1) % count]));
    }
}
