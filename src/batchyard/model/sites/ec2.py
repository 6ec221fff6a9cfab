"""An EC2 site."""

from ipaddress import IPv4Network
from typing import Annotated

from batchyard.model.schema import Line, matching
from batchyard.model.sites.cloud import CloudSite


class Ec2Site(CloudSite):
    driver = "batchyard.providers.ec2.platform:Ec2"
    needs = ("boto3", "boto3; install it with: batchyard doctor --fix --for ec2")

    region: Annotated[str, matching(r"[a-z]+(-[a-z]+)+-\d+", "a region such as eu-central-1")]
    network: Annotated[str, matching(r"subnet-[0-9a-f]+", "a subnet's id, such as subnet-0123abcd")]
    profile: Line | None = None
    bucket: Annotated[str, matching(r"[a-z0-9][a-z0-9.-]{2,62}", "the name of an S3 bucket")] | None = None
    spot: bool = False

    def resolver(self, subnet: IPv4Network) -> str:
        return "169.254.169.253"  # Amazon's, in every VPC
