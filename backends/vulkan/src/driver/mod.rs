//! Safe wrappers of the Vulkan objects that the plugin uses. Nothing here knows an op.

pub mod adapter;
pub mod commands;
mod coopmat2;
mod float_controls;
pub mod gpu;
pub mod instance;
pub mod memory;
pub mod pipeline;
pub mod queue;
pub mod quirks;
pub mod reads;

use ash::prelude::VkResult;
use ash::vk;
use opdock_sdk::{Error, ErrorKind, Result};

/// Turns a Vulkan status into the plugin's error.
pub trait During<T> {
    /// `doing` completes "while …".
    fn during(self, doing: &str) -> Result<T>;
}

impl<T> During<T> for VkResult<T> {
    fn during(self, doing: &str) -> Result<T> {
        self.map_err(|status| {
            let message = format!("the Vulkan driver returned {status:?} while {doing}");
            match status {
                vk::Result::ERROR_OUT_OF_DEVICE_MEMORY | vk::Result::ERROR_OUT_OF_HOST_MEMORY => {
                    Error::out_of_memory(message)
                }
                vk::Result::ERROR_DEVICE_LOST => Error::new(ErrorKind::DeviceLost, message),
                _ => Error::internal(message),
            }
        })
    }
}
