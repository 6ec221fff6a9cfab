description: libvirt and QEMU, for `site prepare`. It takes nothing else of the host over.
recipes: [hypervisor]
