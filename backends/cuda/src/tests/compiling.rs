//! Every source, through NVRTC. `.ci/cuda` installs that, and names it in `NVRTC`.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use opdock_sdk::DType;
use opdock_shaders_cuda::KERNELS;
use rayon::prelude::*;

use super::*;
use crate::compiler::{Compiler, Nvrtc};

const SINGLE_NODES: &[&str] = &[
    "add_id f32[2,2,8] f32[4,8] i32[2,2]",
    "arange start=0 stop=9 step=1",
    "argsort f32[2,5000]",
    "cast f32[2,128] dtype=q5_1",
    "cast f32[2,128] dtype=q1_0",
    "cast f32[2,128] dtype=bf16",
    "cast i64[3] dtype=f16",
    "cont f16[3,5]",
    "conv_2d f16[4,3,3,3] f32[1,3,8,8] stride=1,1 padding=1,1 dilation=1,1",
    "cross_entropy_loss f16[3,100] i32[3]",
    "cross_entropy_loss_back f32[1] f32[3,100] i64[3]",
    "cumsum f16[3,100]",
    "flash_attn_back f32[5,2,64] f32[2,5,64] f32[1,7,64] f32[1,7,64] f32[5,2] f32[5,2] scale=0.5",
    "flash_attn_back f32[5,2,64] f32[2,5,64] bf16[1,7,64] bf16[1,7,64] f32[5,2] f32[5,2] scale=0.5",
    "flash_attn_back f32[5,2,99] f32[2,5,99] f16[1,7,99] f16[1,7,99] f32[5,2] f32[5,2] f16[5,7] scale=0.5",
    "gated_delta_net f32[4,2,128] f32[4,2,128] f32[4,2,128] f32[4,2] f32[4,2] f32[2,128,128]",
    "get_rows q3_k[9,256] i32[2]",
    "get_rows const:f32[9,256] i32[2]",
    "get_rows_back f32[2,8] i32[2] rows=9",
    "mul_mat q8_0[64,256] f32[64,256]",
    "opt_step_sgd f32[9] f16[9] f32[1]",
    "out_prod q4_0[40,64] f32[40,64]",
    "out_prod q4_0[99,64] f16[99,64]",
    "out_prod const:q4_k[99,256] f32[99,64]",
    "out_prod bf16[4096,576] f32[4096,192]",
    "out_prod bf16[4096,575] f32[4096,192]",
    "mul_mat bf16[1536,576] f32[4096,576]",
    "out_prod f32[512,4096] f32[512,8]",
    "out_prod f32[512,8] f32[512,4096]",
    "pool_2d f32[1,3,8,8] mode=max kernel=2,2 stride=2,2 padding=0,0",
    "pool_2d_back f32[1,3,4,4] f32[1,3,8,8] mode=max kernel=2,2 stride=2,2 padding=0,0",
    "repeat_back f32[512,64] shape=1,64",
    "silu f16[4096]",
    "sin f16[4096]",
    "ssm_conv f32[8,7] f32[8,4]",
    "sub bf16[3,5] f32[5]",
    "sum f32[100]",
];

fn all_launches(caps: &Caps) -> Vec<Launch> {
    let mut graphs = Vec::from_iter(SINGLE_NODES.iter().map(ToString::to_string));
    for tokens in [1, 512] {
        graphs.extend([heads(tokens), feed_forward(tokens), experts(tokens)]);
        graphs.push(attention(tokens, ["f16"; 2], 128));
    }
    let caches = [["q8_0", "q4_1"], ["f32", "bf16"], ["bf16", "bf16"]];
    graphs.extend(caches.map(|dtypes| attention(1, dtypes, 64)));
    graphs.extend(FORMULAS.iter().chain([&ACCUMULATION]).map(ToString::to_string));
    let weights = DType::ALL.iter().filter(|dtype| !dtype.is_int());
    let products =
        |dtype| [1, 4, 512].map(|n| format!("mul_mat const:{dtype}[4096,2048] f32[{n},2048]"));
    graphs.extend(weights.flat_map(products));
    graphs.push(attention(1, ["f16"; 2], 256));
    let mut all = Vec::from_iter(graphs.iter().flat_map(|graph| launches(graph, caps)));

    let mut look_up = parse("get_rows const:q6_k[64,256] i32[2]").remove(0);
    look_up.inputs[0].as_mut().unwrap().layout = pack::TILES;
    all.extend(crate::select::select(&look_up, caps).unwrap().launches);
    all
}

#[test]
fn the_graphs_reach_every_source_and_fit_each_card() {
    let small_hopper = Caps { shared_bytes: 64 << 10, wgmma: false, ..caps(90) };
    for caps in [75, 86, 90, 120].map(caps).into_iter().chain([small_hopper]) {
        let launches = all_launches(&caps);
        let files = launches.iter().map(|launch| format!("{}.cu", launch.program().file));
        let sources = KERNELS.iter().map(|source| source.path.to_owned());
        let sources = sources.filter(|path| caps.wgmma || path != "mul_mat/direct.cu");
        assert_eq!(BTreeSet::from_iter(files), BTreeSet::from_iter(sources));
        for launch in launches {
            assert!(launch.grid.shared_bytes <= caps.shared_bytes, "{:?}", launch.program());
            assert!(launch.grid.threads <= 1024, "{:?}", launch.program());
            // Before CUDA 12.1 an argument has at most 4 KiB, which includes the header and padding.
            assert!(launch.fields.bytes.len() + 128 <= 4096, "{:?}", launch.program());
        }
    }
}

#[test]
fn every_source_compiles_for_the_oldest_the_newest_and_hopper() {
    let Some(path) = std::env::var_os("NVRTC") else {
        return eprintln!("skipped: NVRTC does not name a library");
    };
    let nvrtc = Arc::new(Nvrtc::load(Some(path.as_ref()), crate::driver::Version::OLDEST).unwrap());
    let architectures = [75, 90, *nvrtc.architectures.iter().max().unwrap()];
    for architecture in architectures {
        let compiler = Compiler::new(&nvrtc, architecture, None);
        let programs: HashSet<_> =
            all_launches(&caps(architecture)).iter().map(Launch::program).collect();
        let failures: Vec<_> =
            programs.par_iter().filter_map(|program| compiler.cubin(program).err()).collect();
        assert!(failures.is_empty(), "sm_{architecture}: {failures:#?}");
    }
}
