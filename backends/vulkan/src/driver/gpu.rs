//! An open device, its one queue, and the timeline that counts finished submissions.

use std::sync::atomic::AtomicU32;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use ash::vk;
use opdock_sdk::Result;

use super::adapter::{Adapter, Required};
use super::memory::Allocation;
use super::{During, coopmat2};

/// A wait polls for this long before it sleeps. Waking from a sleep costs a good part of a
/// decode step.
const POLL_TIME: Duration = Duration::from_millis(20);

/// A submission's place in the queue's order. The default is before the first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket(u64);

/// A logical device. Everything made from it holds it.
pub struct Gpu {
    pub adapter: Arc<Adapter>,
    pub raw: ash::Device,
    queue: vk::Queue,
    timeline: vk::Semaphore,
    /// Also the lock that Vulkan demands around `queue`.
    progress: Mutex<Progress>,
    /// Small buffers that were freed, the oldest first.
    spares: Mutex<Vec<Allocation>>,
    /// How many more allocations the device allows.
    pub(super) allocations_left: AtomicU32,
}

#[derive(Default)]
struct Progress {
    submitted: Ticket,
    seen_finished: Ticket,
}

impl Gpu {
    pub fn open(adapter: Arc<Adapter>) -> Result<Self> {
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(adapter.queue_family)
            .queue_priorities(&[1.0])];
        let mut features = Required::enabled();
        let mut info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_features(&features.core)
            .push_next(&mut features.core11)
            .push_next(&mut features.core12)
            .push_next(&mut features.core13);
        let mut extensions = Vec::new();
        if adapter.has_extension(ash::khr::portability_subset::NAME) {
            extensions.push(ash::khr::portability_subset::NAME.as_ptr());
        }
        if adapter.host_import.is_some() {
            extensions.push(ash::ext::external_memory_host::NAME.as_ptr());
        }
        let mut coopmat =
            vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        if adapter.caps.coopmat.is_some() {
            extensions.push(ash::khr::cooperative_matrix::NAME.as_ptr());
            info = info.push_next(&mut coopmat);
        }
        let mut coopmat2 = coopmat2::Features::all();
        if adapter.caps.coopmat2 {
            extensions.push(coopmat2::NAME.as_ptr());
            info = info.push_next(&mut coopmat2);
        }
        info = info.enabled_extension_names(&extensions);
        // SAFETY: the adapter has each feature and extension, and `info` borrows live values.
        let raw = unsafe { adapter.instance.raw.create_device(adapter.raw, &info, None) }
            .during("opening the device")?;
        // SAFETY: the device was made with this queue.
        let queue = unsafe { raw.get_device_queue(adapter.queue_family, 0) };
        let mut gpu = Self {
            allocations_left: adapter.properties.limits.max_memory_allocation_count.into(),
            adapter,
            raw,
            queue,
            timeline: vk::Semaphore::null(),
            progress: Mutex::default(),
            spares: Mutex::default(),
        };

        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let info = vk::SemaphoreCreateInfo::default().push_next(&mut kind);
        // SAFETY: timeline semaphores are enabled.
        gpu.timeline =
            unsafe { gpu.raw.create_semaphore(&info, None) }.during("making a semaphore")?;
        Ok(gpu)
    }

    pub(super) fn spares(&self) -> MutexGuard<'_, Vec<Allocation>> {
        self.spares.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn progress(&self) -> MutexGuard<'_, Progress> {
        self.progress.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Starts `commands` after all earlier work.
    ///
    /// # Safety
    /// `commands` is recorded and not pending, and all that it uses lives until it has finished.
    pub(super) unsafe fn submit(&self, commands: vk::CommandBuffer) -> Result<Ticket> {
        let mut progress = self.progress();
        let (commands, semaphores, values) =
            ([commands], [self.timeline], [progress.submitted.0 + 1]);
        let mut signal =
            vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&values);
        let info = vk::SubmitInfo::default()
            .command_buffers(&commands)
            .signal_semaphores(&semaphores)
            .push_next(&mut signal);
        // SAFETY: the lock guards the queue, and the caller vouches for the commands.
        unsafe { self.raw.queue_submit(self.queue, &[info], vk::Fence::null()) }
            .during("submitting work")?;
        progress.submitted = Ticket(values[0]);
        Ok(progress.submitted)
    }

    /// Blocks until the submission has finished.
    pub fn wait(&self, ticket: Ticket) -> Result<()> {
        if ticket <= self.progress().seen_finished {
            return Ok(());
        }
        // A software device needs the core that polling would take.
        let (start, polls) = (Instant::now(), !self.adapter.caps.software);
        while polls && start.elapsed() < POLL_TIME {
            // SAFETY: the semaphore is a live timeline.
            if unsafe { self.raw.get_semaphore_counter_value(self.timeline) }.during("running")?
                >= ticket.0
            {
                break;
            }
            std::hint::spin_loop();
        }
        let (semaphores, values) = ([self.timeline], [ticket.0]);
        let info = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: as above, and the value has been submitted.
        unsafe { self.raw.wait_semaphores(&info, u64::MAX) }.during("running")?;
        let mut progress = self.progress();
        progress.seen_finished = progress.seen_finished.max(ticket);
        Ok(())
    }

    /// Blocks until all work has finished.
    pub fn wait_idle(&self) -> Result<()> {
        let last = self.progress().submitted;
        self.wait(last)
    }

    /// Makes it safe to destroy an object that submitted work may use.
    pub(super) fn wait_before_drop(&self) {
        // The wait fails only on a lost device, which runs nothing any more.
        let _ = self.wait_idle();
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: every object of the device holds it, so only these are left.
        unsafe {
            let _ = self.raw.device_wait_idle();
            self.spares().drain(..).for_each(|spare| spare.free(self));
            self.raw.destroy_semaphore(self.timeline, None);
            self.raw.destroy_device(None);
        }
    }
}
