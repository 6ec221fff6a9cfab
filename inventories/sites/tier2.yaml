# The lab, so that `plan` works on any machine. For a hypervisor, use "provider: libvirt" with its uri and a subnet.
provider: lab
image: alma9
images:
  alma9:
    path: ../../private/AlmaLinux-9-GenericCloud.qcow2
    sha256: "0000000000000000000000000000000000000000000000000000000000000000" # from the vendor's CHECKSUM file
    os: el-9
