//! The Vulkan loader, the instance, and the validation layer's messages.

use std::ffi::{CStr, c_void};
use std::sync::{Arc, Mutex, PoisonError};

use ash::ext::debug_utils;
use ash::vk;
use opdock_sdk::{Error, Result};

use super::During;

const VALIDATION_LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";

/// The first message of the validation layer that no call has reported yet.
type Complaint = Mutex<Option<String>>;

/// A Vulkan instance. The loader stays loaded while it lives.
pub struct Instance {
    pub entry: ash::Entry,
    pub raw: ash::Instance,
    messenger: Option<vk::DebugUtilsMessengerEXT>,
    complaint: Arc<Complaint>,
}

impl Instance {
    /// Loads Vulkan. With `validation`, the Khronos layer watches every call.
    pub fn new(validation: bool) -> Result<Self> {
        // SAFETY: loading runs the initialisers of the system's Vulkan loader, which we trust.
        let entry = unsafe { ash::Entry::load() }.map_err(|error| {
            Error::unsupported(format!("the Vulkan loader is not installed ({error})"))
        })?;
        // SAFETY: the call takes no handle.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) }
            .during("listing its extensions")?;
        let application =
            vk::ApplicationInfo::default().engine_name(c"opdock").api_version(vk::API_VERSION_1_3);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        let mut extensions = Vec::new();
        if lists(&offered, ash::khr::portability_enumeration::NAME) {
            extensions.push(ash::khr::portability_enumeration::NAME.as_ptr());
            info = info.flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
        }
        let layers = [VALIDATION_LAYER.as_ptr()];
        let checks = [vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION];
        let mut checks = vk::ValidationFeaturesEXT::default().enabled_validation_features(&checks);
        if validation {
            extensions.push(debug_utils::NAME.as_ptr());
            extensions.push(ash::ext::validation_features::NAME.as_ptr());
            info = info.enabled_layer_names(&layers).push_next(&mut checks);
        }
        info = info.enabled_extension_names(&extensions);
        // SAFETY: `info` borrows only values that outlive the call.
        let raw = match unsafe { entry.create_instance(&info, None) } {
            Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER) => {
                return Err(Error::unsupported("the Vulkan loader found no driver"));
            }
            Err(vk::Result::ERROR_LAYER_NOT_PRESENT) => {
                let message = "validation=on needs the Khronos validation layer, which is missing";
                return Err(Error::unsupported(message));
            }
            created => created.during("starting")?,
        };
        let mut instance = Self { entry, raw, messenger: None, complaint: Arc::default() };
        if validation {
            instance.listen()?;
        }
        Ok(instance)
    }

    fn listen(&mut self) -> Result<()> {
        use vk::{
            DebugUtilsMessageSeverityFlagsEXT as Severity, DebugUtilsMessageTypeFlagsEXT as Kind,
        };
        let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(Severity::WARNING | Severity::ERROR)
            .message_type(Kind::VALIDATION | Kind::PERFORMANCE)
            .pfn_user_callback(Some(on_message))
            .user_data(Arc::as_ptr(&self.complaint).cast_mut().cast());
        let utils = debug_utils::Instance::new(&self.entry, &self.raw);
        // SAFETY: the extension is enabled, and `complaint` outlives the messenger.
        let messenger = unsafe { utils.create_debug_utils_messenger(&info, None) };
        self.messenger = Some(messenger.during("listening to the validation layer")?);
        Ok(())
    }

    /// Passes `result` on, unless the validation layer has spoken since the last call.
    pub fn validated<T>(&self, result: Result<T>) -> Result<T> {
        match self.complaint.lock().unwrap_or_else(PoisonError::into_inner).take() {
            Some(message) => Err(Error::internal(format!("Vulkan validation: {message}"))),
            None => result,
        }
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: every device holds the instance, so none is left.
        unsafe {
            if let Some(messenger) = self.messenger {
                debug_utils::Instance::new(&self.entry, &self.raw)
                    .destroy_debug_utils_messenger(messenger, None);
            }
            self.raw.destroy_instance(None);
        }
    }
}

/// Whether `extensions` has one of this name.
pub fn lists(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}

unsafe extern "system" fn on_message(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT,
    complaint: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes a valid message, and the pointer that `listen` gave it.
    let (message, complaint) =
        unsafe { ((*data).message_as_c_str(), &*complaint.cast::<Complaint>()) };
    let message = message.unwrap_or_default().to_string_lossy().into_owned();
    tracing::error!("Vulkan validation: {message}");
    complaint.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(message);
    vk::FALSE
}
