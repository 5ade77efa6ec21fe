//! What the pool uses of `std` and rayon, made of loom's types.

pub use loom::hint;

pub mod sync {
    pub use std::sync::{Arc, LockResult, PoisonError};

    pub use loom::sync::{Mutex, MutexGuard};

    pub struct Condvar(loom::sync::Condvar);

    impl Condvar {
        pub fn new() -> Self {
            Self(loom::sync::Condvar::new())
        }

        pub fn notify_all(&self) {
            self.0.notify_all();
        }

        pub fn wait_while<'a, T>(
            &self,
            mut guard: MutexGuard<'a, T>,
            mut must_wait: impl FnMut(&mut T) -> bool,
        ) -> LockResult<MutexGuard<'a, T>> {
            while must_wait(&mut guard) {
                guard = self.0.wait(guard)?;
            }
            Ok(guard)
        }
    }

    pub mod atomic {
        pub use loom::sync::atomic::{AtomicBool, Ordering};

        /// Loom takes a `SeqCst` access as only `AcqRel`, but does model `SeqCst` fences.
        fn fence(order: Ordering) {
            if order == Ordering::SeqCst {
                loom::sync::atomic::fence(order);
            }
        }

        macro_rules! counters {
            ($($name:ident: $type:ty),*) => {$(
                #[derive(Default)]
                pub struct $name(loom::sync::atomic::$name);

                impl $name {
                    pub fn new(value: $type) -> Self {
                        Self(loom::sync::atomic::$name::new(value))
                    }

                    pub fn load(&self, order: Ordering) -> $type {
                        fence(order);
                        self.0.load(order)
                    }

                    pub fn fetch_add(&self, value: $type, order: Ordering) -> $type {
                        let before = self.0.fetch_add(value, order);
                        fence(order);
                        before
                    }
                }

                impl std::ops::Deref for $name {
                    type Target = loom::sync::atomic::$name;

                    fn deref(&self) -> &Self::Target {
                        &self.0
                    }
                }
            )*};
        }

        counters!(AtomicU64: u64, AtomicUsize: usize);
    }
}

pub mod thread {
    pub use loom::thread::yield_now;

    /// With one core, a waiting thread yields at once, which is how loom must be told of a spin.
    pub fn available_parallelism() -> std::io::Result<std::num::NonZeroUsize> {
        Ok(std::num::NonZeroUsize::MIN)
    }
}

pub mod time {
    pub use std::time::Duration;

    /// Every deadline has passed: a helper looks for news once more, and then sleeps.
    #[derive(PartialEq, PartialOrd)]
    pub enum Instant {
        Deadline,
        Now,
    }

    impl Instant {
        pub fn now() -> Self {
            Self::Now
        }
    }

    impl std::ops::Add<Duration> for Instant {
        type Output = Self;

        fn add(self, _: Duration) -> Self {
            Self::Deadline
        }
    }
}

pub mod rayon {
    use std::sync::Arc;

    pub type ThreadPoolBuildError = std::convert::Infallible;
    pub type ThreadPoolBuilder = ThreadPool;

    /// Its threads start with their job. Loom fails a model in which one of them never ends.
    pub struct ThreadPool(usize);

    pub struct BroadcastContext(usize);

    impl BroadcastContext {
        pub fn index(&self) -> usize {
            self.0
        }
    }

    impl ThreadPool {
        pub fn new() -> Self {
            Self(0)
        }

        pub fn thread_name(self, _: impl Fn(usize) -> String) -> Self {
            self
        }

        pub fn num_threads(self, threads: usize) -> Self {
            Self(threads)
        }

        pub fn build(self) -> Result<Self, ThreadPoolBuildError> {
            Ok(self)
        }

        pub fn spawn_broadcast(&self, job: impl Fn(BroadcastContext) + 'static) {
            let job = Arc::new(job);
            for index in 0..self.0 {
                let job = Arc::clone(&job);
                loom::thread::spawn(move || job(BroadcastContext(index)));
            }
        }
    }
}
