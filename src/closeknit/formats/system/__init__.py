"""Files whose format is the kernel's, the runtime's or Node Feature Discovery's."""
