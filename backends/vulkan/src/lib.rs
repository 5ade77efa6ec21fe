//! The Vulkan plugin of opdock.
