//! The user's wishes, and the devices that a workspace uses by them.

use opdock_sdk::{DeviceKind, ProfileMode};

use crate::error::{invalid, list};
use crate::{Canceller, Device, Registry, Result};

/// The user's wishes about placement. Devices are named as for [`Registry::device`].
///
/// ```
/// let policy = opdock::Policy::default().with_preferred("vulkan").with_memory_limit("vulkan", 1 << 30);
/// ```
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Policy {
    /// The devices to use; all of them if empty.
    pub devices: Vec<String>,
    /// A device that gets whatever it takes and has room for, whatever the cost.
    pub prefer: Option<String>,
    /// The most that the workspace may hold on a device, in bytes.
    pub memory_limits: Vec<(String, usize)>,
    /// Asks and calibrates every device, even where the plan is clear without that, so that plans
    /// show all the refusals and predicted times.
    pub explain: bool,
    /// Times every run, for [`Workspace::take_profile`](crate::Workspace::take_profile). Splits
    /// then run one at a time.
    pub profile: Option<ProfileMode>,
    /// For testing plugins: ignore the self-test, fail a plan if `supports_op` fails, lower no op,
    /// reuse no memory, fill it with `0xFF` bytes before each run, and put such bytes around each
    /// tensor for [`Run::check_guards`](crate::Run::check_guards).
    pub guard: bool,
    /// What stops the workspace's work. Without one it has its [own](crate::Workspace::canceller).
    pub canceller: Option<Canceller>,
}

/// A device in a workspace.
#[derive(Clone)]
pub(crate) struct Member {
    pub device: Device,
    /// The user's limit.
    pub limit: Option<usize>,
    pub preferred: bool,
}

impl Member {
    pub fn is(&self, kind: DeviceKind) -> bool {
        self.device.info().kind == kind
    }
}

impl Policy {
    /// Sets [`devices`](Self::devices).
    #[must_use]
    pub fn with_devices(self, devices: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self { devices: devices.into_iter().map(|id| id.as_ref().to_owned()).collect(), ..self }
    }

    /// Sets [`prefer`](Self::prefer).
    #[must_use]
    pub fn with_preferred(self, device: &str) -> Self {
        Self { prefer: Some(device.to_owned()), ..self }
    }

    /// Adds to [`memory_limits`](Self::memory_limits). A device's last limit counts.
    #[must_use]
    pub fn with_memory_limit(mut self, device: &str, bytes: usize) -> Self {
        self.memory_limits.push((device.to_owned(), bytes));
        self
    }

    /// Sets [`explain`](Self::explain).
    #[must_use]
    pub fn with_explain(self, explain: bool) -> Self {
        Self { explain, ..self }
    }

    /// Sets [`profile`](Self::profile).
    #[must_use]
    pub fn with_profile(self, profile: ProfileMode) -> Self {
        Self { profile: Some(profile), ..self }
    }

    /// Sets [`guard`](Self::guard).
    #[must_use]
    pub fn with_guard(self, guard: bool) -> Self {
        Self { guard, ..self }
    }

    /// Sets [`canceller`](Self::canceller).
    #[must_use]
    pub fn with_canceller(self, canceller: Canceller) -> Self {
        Self { canceller: Some(canceller), ..self }
    }

    /// The devices, the best first.
    pub(super) fn members(&self, registry: &Registry) -> Result<Vec<Member>> {
        let preferred = self.prefer.as_deref().map(|id| registry.device(id)).transpose()?;
        let limits =
            self.memory_limits.iter().map(|(id, bytes)| Ok((registry.device(id)?, *bytes)));
        let limits = limits.collect::<Result<Vec<_>>>()?;
        let mut devices = match self.devices[..] {
            [] => registry.devices(),
            _ => self.devices.iter().map(|id| registry.device(id)).collect::<Result<_>>()?,
        };
        if let Some(preferred) = preferred.as_ref().filter(|device| !devices.contains(device)) {
            return Err(invalid!("{preferred} is preferred, but is not among the devices to use"));
        }
        if devices.is_empty() {
            let skipped = registry.skipped().into_iter();
            let reasons: Vec<_> =
                skipped.map(|file| (file.path.display().to_string(), file.reason)).collect();
            let why =
                if reasons.is_empty() { "no plugin was found".to_owned() } else { list(&reasons) };
            return Err(invalid!("there are no devices: {why}"));
        }
        devices.sort_by_cached_key(|device| {
            (device.is_lost(), Some(device) != preferred.as_ref(), rank(device.info().kind))
        });

        let mut members: Vec<Member> = Vec::new();
        for device in devices {
            // One piece of hardware is used through one plugin, unless the user names both.
            let same_hardware = |other: &Device| {
                self.devices.is_empty()
                    && device.info().uuid.is_some()
                    && other.info().uuid == device.info().uuid
            };
            if members.iter().any(|member| member.device == device || same_hardware(&member.device))
            {
                continue;
            }
            let limit = limits.iter().rfind(|(other, _)| *other == device || same_hardware(other));
            let limit = limit.map(|(_, bytes)| *bytes);
            members.push(Member { limit, preferred: Some(&device) == preferred.as_ref(), device });
        }
        Ok(members)
    }
}

/// Breaks ties between predicted times: lower is better.
fn rank(kind: DeviceKind) -> u8 {
    match kind {
        DeviceKind::DiscreteGpu => 0,
        DeviceKind::IntegratedGpu => 1,
        DeviceKind::Cpu => 3,
        DeviceKind::Software => 4,
        _ => 2,
    }
}
