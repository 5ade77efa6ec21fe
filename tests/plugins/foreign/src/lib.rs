//! A plugin with the host's version number, but tables of another layout.

// The StableAbi derive puts its impls inside a constant.
#![allow(non_local_definitions)]

use abi_stable::StableAbi;
use abi_stable::type_layout::TypeLayout;

#[repr(C)]
#[derive(StableAbi)]
struct Tables {
    abi_version: u32,
    run: u64,
}

#[unsafe(no_mangle)]
extern "C" fn opdock_plugin_entry(_host: *const opdock_abi::Host) -> &'static Tables {
    &Tables { abi_version: opdock_abi::ABI_VERSION, run: 0 }
}

#[unsafe(no_mangle)]
extern "C" fn opdock_plugin_layout() -> &'static TypeLayout {
    Tables::LAYOUT
}
