//! Sets IEEE behaviour in every shader, as far as the device has it.
//!
//! GLSL cannot ask for these modes conditionally, so they are added to the SPIR-V.

use ash::vk;

const HEADER_WORDS: usize = 5;
const OP_ENTRY_POINT: u32 = 15;
const OP_EXECUTION_MODE: u32 = 16;
const OP_CAPABILITY: u32 = 17;

/// One of SPIR-V's floating-point execution modes, for floats of one width.
#[derive(Clone, Copy, Debug)]
pub struct FloatMode {
    capability: u32,
    mode: u32,
    bits: u32,
}

/// Rounding to nearest even, and keeping subnormals, signed zeros, infinities and NaN.
pub fn supported_modes(device: &vk::PhysicalDeviceVulkan12Properties) -> Vec<FloatMode> {
    let modes = [
        (
            4467,
            4462,
            [device.shader_rounding_mode_rte_float16, device.shader_rounding_mode_rte_float32],
        ),
        (
            4464,
            4459,
            [device.shader_denorm_preserve_float16, device.shader_denorm_preserve_float32],
        ),
        (
            4466,
            4461,
            [
                device.shader_signed_zero_inf_nan_preserve_float16,
                device.shader_signed_zero_inf_nan_preserve_float32,
            ],
        ),
    ];
    let widths = |(capability, mode, has): (u32, u32, [vk::Bool32; 2])| {
        let widths = [16, 32].into_iter().zip(has).filter(|&(_, has)| has == vk::TRUE);
        widths.map(move |(bits, _)| FloatMode { capability, mode, bits })
    };
    modes.into_iter().flat_map(widths).collect()
}

/// A copy of the module `spirv`, which has one entry point, with `modes` set.
pub fn with_modes(spirv: &[u8], modes: &[FloatMode]) -> Vec<u32> {
    let words: Vec<u32> =
        spirv.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    let length = |at: usize| (words[at] >> 16) as usize;
    let mut entry = HEADER_WORDS;
    while words[entry] & 0xffff != OP_ENTRY_POINT {
        entry += length(entry);
    }
    let (function, after_entry) = (words[entry + 2], entry + length(entry));

    let mut module = words[..HEADER_WORDS].to_vec();
    module.extend(modes.iter().flat_map(|mode| [2 << 16 | OP_CAPABILITY, mode.capability]));
    module.extend(&words[HEADER_WORDS..after_entry]);
    module
        .extend(modes.iter().flat_map(|m| [4 << 16 | OP_EXECUTION_MODE, function, m.mode, m.bits]));
    module.extend(&words[after_entry..]);
    module
}
