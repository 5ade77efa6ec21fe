//! Sets IEEE behaviour in every shader, as far as the device has it.
//!
//! GLSL cannot ask for these modes conditionally, so they are added to the SPIR-V.

use ash::vk::{self, ShaderFloatControlsIndependence as Independence};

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
    let rounding = [
        device.shader_rounding_mode_rte_float16,
        device.shader_rounding_mode_rte_float32,
        device.shader_rounding_mode_rte_float64,
    ];
    let subnormals = [
        device.shader_denorm_preserve_float16,
        device.shader_denorm_preserve_float32,
        device.shader_denorm_preserve_float64,
    ];
    let specials = [
        device.shader_signed_zero_inf_nan_preserve_float16,
        device.shader_signed_zero_inf_nan_preserve_float32,
        device.shader_signed_zero_inf_nan_preserve_float64,
    ];
    let modes = [
        (4467, 4462, widths(rounding, device.rounding_mode_independence)),
        (4464, 4459, widths(subnormals, device.denorm_behavior_independence)),
        (4466, 4461, widths(specials, Independence::ALL)),
    ];
    let each = |(capability, mode, widths): (u32, u32, Vec<u32>)| {
        widths.into_iter().map(move |bits| FloatMode { capability, mode, bits })
    };
    modes.into_iter().flat_map(each).collect()
}

/// The widths to set a mode for, if the device `has` it for 16, 32 and 64 bits. No shader has
/// floats of 64 bits, but widths that the device ties together must get a mode together.
fn widths(has: [vk::Bool32; 3], independence: Independence) -> Vec<u32> {
    let tied: &[&[usize]] = match independence {
        Independence::ALL => &[&[0], &[1]],
        Independence::TYPE_32_ONLY => &[&[0, 2], &[1]],
        _ => &[&[0, 1, 2]],
    };
    let supported = tied.iter().filter(|group| group.iter().all(|&index| has[index] == vk::TRUE));
    supported.flat_map(|group| group.iter().map(|index| 16 << index)).collect()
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tied_widths_get_a_mode_together_or_not_at_all() {
        for (has, independence, expected) in [
            ([1, 1, 1], Independence::ALL, &[16, 32][..]),
            ([1, 0, 0], Independence::ALL, &[16]),
            ([1, 1, 1], Independence::TYPE_32_ONLY, &[16, 64, 32]),
            ([1, 1, 0], Independence::TYPE_32_ONLY, &[32]),
            ([1, 1, 1], Independence::NONE, &[16, 32, 64]),
            ([1, 0, 1], Independence::NONE, &[]),
        ] {
            assert_eq!(widths(has, independence), expected);
        }
    }
}
